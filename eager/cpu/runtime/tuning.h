// The ways to read weights from memory between which tuning.py chooses. All of them give the same bits.
#pragma once

#include "simd/vec.h"

namespace gs {

enum class Batches { in_order, groups, staged_groups };

struct Tuning {
  int streams;             // 1 or 4, side by side, for a matmul of a few tokens
  int cache_level;         // the cache that weights are prefetched into; with 0 they do not displace what is in L2
  int64_t prefetch_bytes;  // bytes that prefetching runs ahead
  int quantised_streams;   // the same for codes: 1, 2 or 4
  int quantised_cache_level;
  int64_t quantised_prefetch_bytes;
  Batches batches;  // how some tokens go over the rows; see matmul.cpp
  bool broadcasts;  // many tokens share a copy of the weights, where the instruction set has that way
};

inline Tuning tuning;

// On Zen 4, memory is read fastest into L2.
INLINE void prefetch_into(int cache_level, const char* address) {
  if (cache_level == 2) __builtin_prefetch(address, 0, 2);
  else if (cache_level == 1) __builtin_prefetch(address);
  else __builtin_prefetch(address, 0, 0);
}

}  // namespace gs
