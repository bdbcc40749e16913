#include <cmath>
#include <numeric>

#include "runtime/call.h"

namespace gs {
namespace {

constexpr int64_t kMaxExperts = 1024;

float nan_last(float x) { return x == x ? x : -kInf; }

// Puts the indices of the best `kept` of `count` values at the front of `order`, best first and ties by index.
void select_top(int32_t* order, const float* values, int64_t count, int64_t kept) {
  std::iota(order, order + count, 0);
  std::partial_sort(order, order + kept, order + count,
                    [=](int32_t a, int32_t b) { return values[a] > values[b] || (values[a] == values[b] && a < b); });
}

// The arguments that both ops begin with.
struct Router {
  Tensor logits;
  int64_t tokens, experts, top_k;
  bool is_softmax;
  Scratch<double> exponentials;
  Scratch<float> scores, choices;
  Scratch<int32_t> order;

  explicit Router(Call& call) : logits(call.input(floating, {any, any})), top_k(call.integer()) {
    std::string_view scoring = call.text();
    tokens = logits.shape[0];
    experts = logits.shape[1];
    is_softmax = scoring == "softmax";
    accept((is_softmax || scoring == "sigmoid") && top_k > 0 && top_k <= experts && experts <= kMaxExperts);
    exponentials = call.scratch<double>(experts);
    order = call.scratch<int32_t>(experts);
    scores = call.scratch(experts);
    choices = call.scratch(experts);
  }

  void score(const Worker& worker, int64_t token, const float* bias) const {
    float* x = worker[scores];
    double *e = worker[exponentials], sum = 0;
    load_row(x, row_of(logits, token), experts);
    double top = *std::max_element(x, x + experts);
    for (int64_t i = 0; i < experts; ++i) sum += e[i] = std::exp(is_softmax ? x[i] - top : -x[i]);
    for (int64_t i = 0; i < experts; ++i) {
      x[i] = is_softmax ? e[i] / sum : 1 / (1 + e[i]);
      worker[choices][i] = nan_last(bias ? x[i] + bias[i] : x[i]);
    }
  }
};

KERNEL(route_experts) {
  Router r(call);
  bool normalise = call.flag();
  double scale = call.number();
  Tensor bias = call.optional(floating, {r.experts});
  int64_t groups = call.integer(), kept = call.integer();
  accept(kept > 0 && kept <= groups && r.experts % groups == 0);
  int64_t size = r.experts / groups;
  accept((groups == 1 || size > 1) && r.top_k <= size * kept);
  Tensor chosen = call.output(Dtype::i64, {r.tokens, r.top_k}), weights = call.output(Dtype::f32, {r.tokens, r.top_k});
  auto biases = call.scratch(r.experts), group_scores = call.scratch(groups);

  call.launch(r.tokens * r.experts * 32, [=](const Worker& worker) {
    float *scores = worker[r.scores], *choices = worker[r.choices];
    int32_t* order = worker[r.order];
    if (bias) load_row(worker[biases], row_of(bias), r.experts);
    for (auto [token, end] = worker.share(r.tokens); token < end; ++token) {
      r.score(worker, token, bias ? worker[biases] : nullptr);
      if (groups > 1) {
        for (int64_t group = 0; group < groups; ++group) {
          const float* members = choices + group * size;
          select_top(order, members, size, 2);
          worker[group_scores][group] = nan_last(members[order[0]] + members[order[1]]);
        }
        select_top(order, worker[group_scores], groups, kept);
        for (int64_t i = kept; i < groups; ++i) std::fill_n(choices + order[i] * size, size, -kInf);
      }
      select_top(order, choices, r.experts, r.top_k);
      double sum = 0;
      for (int64_t i = 0; i < r.top_k; ++i) sum += scores[order[i]];
      for (int64_t i = 0; i < r.top_k; ++i) {
        write<int64_t>(chosen.at(token, i), order[i]);
        write<float>(weights.at(token, i), scores[order[i]] / (normalise ? sum + 1e-20 : 1) * scale);
      }
    }
  });
}

KERNEL(expert_load) {
  Router r(call);
  Tensor counts = call.output(Dtype::i64, {r.experts}), sums = call.output(Dtype::f32, {r.experts});

  call.launch(0, [=](const Worker& worker) {
    if (worker.thread > 0) return;
    for (int64_t i = 0; i < r.experts; ++i) write<int64_t>(counts.at(i), 0), write<float>(sums.at(i), 0);
    for (int64_t token = 0; token < r.tokens; ++token) {
      r.score(worker, token, nullptr);
      int32_t* order = worker[r.order];
      select_top(order, worker[r.choices], r.experts, r.top_k);
      for (int64_t i = 0; i < r.top_k; ++i) write(counts.at(order[i]), counts.integer(order[i]) + 1);
      for (int64_t i = 0; i < r.experts; ++i) write(sums.at(i), sums.real(i) + worker[r.scores][i]);
    }
  });
}

}  // namespace
}  // namespace gs
