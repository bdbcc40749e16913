// token_logprobs. Nothing is sorted but a heap of the likeliest tokens, whose worst is the bar for the rest.
#include <algorithm>
#include <numeric>

#include "simd/exponential.h"
#include "vocabulary.h"

namespace gs {
namespace {

void find_likeliest(int64_t* ids, int64_t count, const float* x, int64_t vocab) {
  auto comes_first = [x](int64_t a, int64_t b) {
    if (std::isnan(x[a]) || std::isnan(x[b])) return std::isnan(x[a]) && (!std::isnan(x[b]) || a < b);
    return x[a] > x[b] || (x[a] == x[b] && a < b);
  };
  std::iota(ids, ids + count, 0);
  std::make_heap(ids, ids + count, comes_first);
  each_passing(
      vocab, [&](int64_t i) { return ~(load(x + i) <= x[ids[0]]); },
      [&](int64_t id) {
        if (id < count || id >= vocab || !comes_first(id, ids[0])) return;
        std::pop_heap(ids, ids + count, comes_first);
        ids[count - 1] = id;
        std::push_heap(ids, ids + count, comes_first);
      });
  std::sort_heap(ids, ids + count, comes_first);
}

KERNEL(token_logprobs) {
  Tensor logits = logits_input(call);
  int64_t rows = logits.shape[0], vocab = logits.shape[1];
  Tensor tokens = call.input(Dtype::i64, {rows});
  int64_t count = call.integer();
  accept(logits.dtype == Dtype::f32 && count >= 0 && count <= vocab);
  Tensor own = call.output(Dtype::f32, {rows});
  Tensor values = call.output(Dtype::f32, {rows, count}), ids = call.output(Dtype::i64, {rows, count});
  auto scores = call.scratch(vocab);
  auto likeliest = call.scratch<int64_t>(count);

  call.launch(work_in(logits), [=](const Worker& worker) {
    float* x = worker[scores];
    for (auto [row, end] = worker.share(rows); row < end; ++row) {
      load_scores(x, logits, row);
      const float best = maximum(x, vocab);
      const float log_total = std::log(sum_of(vocab, [&](int64_t i) { return exp(load(x + i) - best); }));
      write(own.at(row), x[checked("tokens", tokens.integer(row), 0, vocab)] - best - log_total);
      if (count) find_likeliest(worker[likeliest], count, x, vocab);
      for (int64_t i = 0; i < count; ++i) {
        write(ids.at(row, i), worker[likeliest][i]);
        write(values.at(row, i), x[worker[likeliest][i]] - best - log_total);
      }
    }
  });
}

}  // namespace
}  // namespace gs
