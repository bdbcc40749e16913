// Exponentials of vectors, by polynomials.
#pragma once

#include "vec.h"

namespace gs {

// e^x to about one unit in the last place. Zero below -87, e^88 above 88, and NaN for NaN.
INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  Vec clamped = x > 88.0f ? splat(88.0f) : x;
  Vec shifted = fma(clamped, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
  Vec r = fma(n, splat(-1.42860682e-6f), fma(n, splat(-0.693145752f), clamped));  // ln 2, in two parts
  Vec series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = fma(series, r, splat(term));
  return x < -87.0f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

// 2^x for x up to 127, within 2e-7 of itself. Zero below -126.5, and NaN for NaN. The vectors go through each stage
// together, since one alone would wait for its own results.
template <int Count>
INLINE void exp2_each(Vec (&x)[Count]) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves the result's biased exponent in the low bits
  auto each = [](auto visit) __attribute__((always_inline)) { UNROLL for (int i = 0; i < Count; ++i) visit(i); };
  Vec shifted[Count], series[Count];
  each([&](int i) { x[i] = larger(splat(-127), x[i]); });
  each([&](int i) { shifted[i] = x[i] + kRounder; });
  each([&](int i) { x[i] -= shifted[i] - kRounder; });
  each([&](int i) { series[i] = splat(0.00132647272f); });  // a minimax fit on [-0.5, 0.5]
  UNROLL for (float term : {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f}) {
    each([&](int i) { series[i] = fma(series[i], x[i], splat(term)); });
  }
  each([&](int i) { x[i] = series[i] * (Vec)((Bits)shifted[i] << 23); });
}

// Replaces each of `count` floats, up to a whole vector, with 2 to the power of `exponent(it)`. Returns each lane's
// sum, which is taken in order.
template <int Count = kRegisters / 4>
INLINE Vec exponentiate(float* x, int64_t count, auto exponent, Vec sums = Vec{}) {
  for (; count > (Count - 1) * kLanes; count -= Count * kLanes, x += Count * kLanes) {
    Vec powers[Count];
    UNROLL for (int i = 0; i < Count; ++i) powers[i] = exponent(load(x + i * kLanes));
    exp2_each(powers);
    UNROLL for (int i = 0; i < Count; ++i) store(x + i * kLanes, powers[i]), sums += powers[i];
  }
  if constexpr (Count > 1) return exponentiate<Count / 2>(x, count, exponent, sums);
  else return sums;
}

}  // namespace gs
