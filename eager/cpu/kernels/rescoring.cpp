// rescore_best. One pass finds the lowest of a row's best logits, and a second computes those logits again.
#include "vocabulary.h"

namespace gs {
namespace {

constexpr int64_t kMaxCount = 64;

// The `count`-th highest of x, whose last vector is padded by -inf.
float lowest_of_best(const float* x, int64_t vocab, int64_t count) {
  float best[kMaxCount];  // highest first
  std::fill_n(best, count, -kInf);
  each_passing(
      vocab, [&](int64_t i) { return load(x + i) > best[count - 1]; },
      [&](int64_t token) {
        if (!(x[token] > best[count - 1])) return;  // an earlier lane has raised the bar
        int64_t place = count - 1;
        for (; place > 0 && best[place - 1] < x[token]; --place) best[place] = best[place - 1];
        best[place] = x[token];
      });
  return best[count - 1];
}

KERNEL(rescore_best) {
  Tensor logits = call.updated(Dtype::f32, {any, any});
  int64_t tokens = logits.shape[0], vocab = logits.shape[1];
  Tensor x = call.input(floating, {tokens, any});
  int64_t hidden = x.shape[1];
  Tensor matrix = call.input(floating, {vocab, hidden});
  int64_t count = call.integer();
  Tensor bias = call.optional(floating, {vocab});
  accept(count > 0 && count <= std::min(kMaxCount, vocab) && hidden > 0);
  auto scores = call.scratch(vocab), inputs = call.scratch(hidden), weights = call.scratch(hidden);

  call.launch(work_in(logits), [=](const Worker& worker) {
    float *score = worker[scores], *input = worker[inputs], *weight = worker[weights];
    auto exact_logit = [&](int64_t id) {
      float added[kLanes] = {};
      if (bias) load_row(added, row_of(bias, id), 1);
      load_row(weight, row_of(matrix, id), hidden);
      Vec sum{};
      for (int64_t i = 0; i < hidden; i += kLanes) sum += first(load(weight + i) * load(input + i), hidden - i, 0);
      return reduce(sum, add) + added[0];
    };
    for (auto [row, end] = worker.share(tokens); row < end; ++row) {
      load_scores(score, logits, row);
      load_row(input, row_of(x, row), hidden);
      const float bar = lowest_of_best(score, vocab, count);
      each_passing(
          vocab, [&](int64_t i) { return load(score + i) >= bar; },
          [&, token = row](int64_t id) {
            if (id < vocab) write(logits.at(token, id), exact_logit(id));
          });
    }
  });
}

}  // namespace
}  // namespace gs
