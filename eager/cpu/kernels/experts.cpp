#include "matmul.h"

namespace gs {

void plan_routed_layer(Call& call, Tensor x, const std::vector<Weight>& weights) {
  Tensor experts = call.optional(Dtype::i64, {x.shape[0], any});
  int64_t parts = call.integer(), choices = (experts ? experts : x).shape[1], outputs = 0;
  accept(parts > 0 && !weights.empty() && weights.size() % parts == 0);
  int64_t count = weights.size() / parts;
  accept(experts ? x.shape[1] == 1 || x.shape[1] == choices : choices == count);
  if (x.shape[1] == 1) x.stride[1] = 0;
  std::vector<Weight> by_expert;
  by_expert.reserve(weights.size());
  for (int64_t expert = 0; expert < count; ++expert)
    for (int64_t part = 0; part < parts; ++part) {
      by_expert.push_back(weights[part * count + expert]);
      accept(by_expert.back().outputs == by_expert[part].outputs);
      if (expert == 0) outputs += by_expert.back().outputs;
    }
  Tensor out = call.output(x.dtype, {x.shape[0], choices, outputs});
  launch_matmul(call, {.x = x, .out = out, .weights = std::move(by_expert), .parts = parts, .experts = experts});
}

namespace {

KERNEL(routed_linear) {
  Tensor x = call.input(floating, {any, any, any});
  plan_routed_layer(call, x, dense_weights(call, x, true));
}

KERNEL(combine_experts) {
  Tensor y = call.input(floating, {any, any, any});
  int64_t tokens = y.shape[0], choices = y.shape[1], hidden = y.shape[2];
  Tensor weights = call.input(Dtype::f32, {tokens, choices}), shared = call.optional(y.dtype, {tokens, hidden});
  Tensor out = call.output(Dtype::f32, {tokens, hidden});
  auto sums = call.scratch(hidden), terms = call.scratch(hidden);

  call.launch(tokens * choices * hidden, [=](const Worker& worker) {
    float *sum = worker[sums], *term = worker[terms];
    auto accumulate = [&](Strided row, float weight) {
      load_row(term, row, hidden);
      for (int64_t i = 0; i < hidden; i += kLanes) store(sum + i, fma(load(term + i), splat(weight), load(sum + i)));
    };
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      std::fill_n(sum, round_up(hidden, kLanes), 0.0f);
      for (int64_t choice = 0; choice < choices; ++choice)
        accumulate(row_of(y, token, choice), read<float>(weights.at(token, choice)));
      if (shared) accumulate(row_of(shared, token), 1);
      store_row(row_of(out, token), sum, hidden);
    }
  });
}

KERNEL(reweigh_experts) {
  Tensor weights = call.input(Dtype::f32, {any, any});
  int64_t tokens = weights.shape[0], choices = weights.shape[1];
  Tensor experts = call.input(Dtype::i64, {tokens, choices});
  float floor = call.number(), scale = call.number();
  Tensor scales = call.optional(floating, {any}), out = call.output(Dtype::f32, {tokens, choices});

  call.launch(tokens * choices * 8, [=](const Worker& worker) {
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      float sum = 0, expert_scale[kLanes] = {1};
      for (int64_t i = 0; i < choices; ++i) sum += read<float>(weights.at(token, i));
      for (int64_t i = 0; i < choices; ++i) {
        if (scales)
          load_row(expert_scale, row_of(scales, checked("experts", experts.integer(token, i), 0, scales.shape[0])), 1);
        write(out.at(token, i), read<float>(weights.at(token, i)) / (sum + floor) * scale * expert_scale[0]);
      }
    }
  });
}

}  // namespace
}  // namespace gs
