#pragma once

#include <cmath>

#include "runtime/call.h"
#include "simd/lanes.h"

namespace gs {

// Reads logits [rows, vocab]. Up to 2^24, float32 counts tokens exactly.
inline Tensor logits_input(Call& call) {
  Tensor logits = call.input(floating, {any, any});
  accept(logits.shape[1] > 0 && logits.shape[1] <= 1 << 24);
  return logits;
}

// One thread takes a whole row, so a single row gains nothing from more.
inline int64_t work_in(const Tensor& logits) { return (logits.shape[0] - 1) * logits.shape[1]; }

// Loads a row with its last vector padded by -inf, so that later passes need no tail.
inline void load_scores(float* x, const Tensor& logits, int64_t row) {
  load_row(x, row_of(logits, row), logits.shape[1]);
  std::fill(x + logits.shape[1], x + round_up(logits.shape[1], kLanes), -kInf);
}

// Visits, in order, each index whose lane passes `test(first index of the vector)`.
template <class Test, class Visit>
INLINE void each_passing(int64_t count, Test test, Visit visit) {
  for (int64_t i = 0; i < count; i += kLanes)
    for (uint32_t lanes = lanes_set(test(i)); lanes; lanes &= lanes - 1) visit(i + std::countr_zero(lanes));
}

// Adds `term(first index of the vector)`, in double across short runs: a float32 total would lose the small terms of a
// large vocabulary.
template <class Term>
INLINE double sum_of(int64_t count, Term term) {
  double total = 0;
  for (int64_t run = 0; run < count; run += 16 * kLanes) {
    Vec sum{};
    for (int64_t i = run; i < std::min(count, run + 16 * kLanes); i += kLanes) sum += term(i);
    total += reduce(sum, add);
  }
  return total;
}

// The largest of `count` floats, or NaN if any is NaN.
inline float maximum(const float* x, int64_t count) {
  Vec top = splat(-kInf);
  Ints invalid{};
  for (int64_t i = 0; i < count; i += kLanes) top = larger(load(x + i), top), invalid |= load(x + i) != load(x + i);
  return lanes_set(invalid) ? NAN : reduce(top, larger);
}

}  // namespace gs
