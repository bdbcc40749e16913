#pragma once

#include "runtime/tensor.h"

namespace gs {

// Cumulative lengths start at 0, never fall, and stay within the packed tokens.
inline void check_query_starts(const Tensor& starts, int64_t tokens) {
  int64_t previous = checked("query_starts[0]", starts.integer(0), 0, 1);
  for (int64_t row = 1; row < starts.shape[0]; ++row)
    previous = checked("query_starts", starts.integer(row), previous, tokens + 1);
}

}  // namespace gs
