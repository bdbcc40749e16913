#include "norms.h"

#include "torch_rows.h"

namespace gs {
namespace {

void centre(float* x, int64_t count) {
  Vec sums{};
  for (int64_t i = 0; i < count; i += kLanes) sums += load(x + i);
  float mean = reduce(sums, add) / count;
  for (int64_t i = 0; i < count; i += kLanes) store(x + i, first(load(x + i) - mean, count - i, 0));
}

void plan_norm(Call& call, bool is_layer_norm, const TorchRows* torch = nullptr) {
  Tensor x = torch ? torch->rows : call.input(floating, {any, any});
  int64_t tokens = x.shape[0], hidden = x.shape[1];
  Tensor weight = call.input(floating, {hidden});
  Tensor bias = is_layer_norm ? call.input(weight.dtype, {hidden}) : Tensor{};
  float eps = call.number();
  Tensor residual = call.skip_none() ? Tensor{} : call.updated(Dtype::f32, {tokens, hidden});
  float scale = is_layer_norm ? 1 : call.number(), offset = is_layer_norm ? 0 : call.number();
  accept(!torch || weight.dtype == x.dtype);
  Tensor out = torch ? torch->output(call) : call.output(weight.dtype, {tokens, hidden});
  auto values = call.scratch(hidden), stream = call.scratch(hidden);
  auto weights = call.scratch(hidden), biases = call.scratch(hidden);

  call.launch(tokens * hidden * 2, [=](const Worker& worker) {
    float* h = worker[values];
    auto add_row = [&](const float* by) {
      for (int64_t i = 0; i < hidden; i += kLanes) store(h + i, load(h + i) + load(by + i));
    };
    load_weights(worker[weights], weight, offset);
    if (is_layer_norm) load_row(worker[biases], row_of(bias), hidden);
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      load_row(h, row_of(x, token), hidden);
      for (int64_t i = 0; scale != 1 && i < hidden; i += kLanes) store(h + i, load(h + i) * scale);
      if (residual) {
        load_row(worker[stream], row_of(residual, token), hidden);
        add_row(worker[stream]);
        store_row(row_of(residual, token), h, hidden);
      }
      if (is_layer_norm) centre(h, hidden);
      normalise(h, worker[weights], hidden, eps);
      if (is_layer_norm) add_row(worker[biases]);
      store_row(row_of(out, token), h, hidden);
    }
  });
}

KERNEL(rms_norm) { plan_norm(call, false); }
KERNEL(layer_norm) { plan_norm(call, true); }

KERNEL(unit_heads) {
  Tensor x = call.input(floating, {any, any});
  int64_t tokens = x.shape[0], width = x.shape[1], heads = call.integer(), head_dim = call.integer();
  float eps = call.number();
  accept(heads > 0 && head_dim > 0 && heads <= width / head_dim);
  Tensor out = call.output(x.dtype, {tokens, width});
  auto values = call.scratch(width), ones = call.scratch(head_dim);

  call.launch(tokens * width, [=](const Worker& worker) {
    float* h = worker[values];
    int64_t start = width - heads * head_dim;
    std::fill_n(worker[ones], round_up(head_dim, kLanes), 1.0f);
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      load_row(h, row_of(x, token), start);
      store_row(row_of(out, token), h, start);
      for (int64_t column = start; column < width; column += head_dim) {
        load_row(h, row_of(x, token, column), head_dim);
        normalise(h, worker[ones], head_dim, eps);
        store_row(row_of(out, token, column), h, head_dim);
      }
    }
  });
}

}  // namespace

void plan_torch_layer_norm(Call& call) {
  TorchRows torch(call);
  plan_norm(call, true, &torch);
}

}  // namespace gs
