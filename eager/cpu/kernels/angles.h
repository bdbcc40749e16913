#pragma once

#include <cmath>

#include "runtime/tensor.h"

namespace gs {

// One token's cosines and sines, into out [tokens, 2, pairs].
inline void write_angles(const Tensor& out, int64_t token, int64_t position, const float* frequencies, float scale) {
  for (int64_t pair = 0; pair < out.shape[2]; ++pair) {
    float angle = float(position) * frequencies[pair];
    write(out.at(token, 0, pair), std::cos(angle) * scale);
    write(out.at(token, 1, pair), std::sin(angle) * scale);
  }
}

}  // namespace gs
