// The nonlinearities, on one vector.
#pragma once

#include "simd/exponential.h"

namespace gs {

INLINE Vec silu(Vec x) { return x / (1.0f + exp(-x)); }
INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }
INLINE Vec relu(Vec x) { return x < 0.0f ? Vec{} : x; }

// Near zero the quotient would cancel, and the series does not.
INLINE Vec tanh(Vec x) {
  Vec square = x * x, series = splat(62.0f / 2835);
  for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fma(series, square, splat(term));
  return square < 0.0625f ? x * series : 1.0f - 2.0f / (exp(2.0f * x) + 1.0f);
}

// (1 + tanh u) / 2 is the sigmoid of 2u.
INLINE Vec gelu_tanh(Vec x) { return x / (1.0f + exp(-1.59576912f * x * fma(x * x, splat(0.044715f), splat(1)))); }

// erfc by formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7.
INLINE Vec gelu(Vec x) {
  Vec z = larger(x, -x) * 0.707106781f, t = 1.0f / fma(z, splat(0.3275911f), splat(1));
  Vec series = splat(1.061405429f);
  for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
  Vec tail = 0.5f * series * t * exp(-z * z);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

}  // namespace gs
