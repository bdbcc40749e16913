#pragma once

#include <cmath>

#include "runtime/tensor.h"
#include "simd/lanes.h"

namespace gs {

inline void load_weights(float* to, const Tensor& weight, float offset) {
  load_row(to, row_of(weight), weight.shape[0]);
  for (int64_t i = 0; offset != 0 && i < weight.shape[0]; i += kLanes) store(to + i, load(to + i) + offset);
}

// Scales x, whose last vector is padded with zeros, to unit root mean square and then by weight.
inline void normalise(float* x, const float* weight, int64_t count, float eps) {
  Vec squares{};
  for (int64_t i = 0; i < count; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  float factor = 1.0f / std::sqrt(reduce(squares, add) / count + eps);
  for (int64_t i = 0; i < count; i += kLanes) store(x + i, load(x + i) * factor * load(weight + i));
}

}  // namespace gs
