#pragma once

#include "call.h"

namespace gs {

// Reads logits [rows, vocab]. Up to 2^24, float32 counts tokens exactly.
inline Tensor logits_input(Call& call) {
  Tensor logits = call.input(floating, {any, any});
  accept(logits.shape[1] > 0 && logits.shape[1] <= 1 << 24);
  return logits;
}

// One thread takes a whole row, so a single row gains nothing from more.
inline int64_t work_in(const Tensor& logits) { return (logits.shape[0] - 1) * logits.shape[1]; }

}  // namespace gs
