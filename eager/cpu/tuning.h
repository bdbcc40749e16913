// The ways to read weights from memory between which tuning.py chooses. All of them give the same bits.
#pragma once

#include <cstdint>

namespace gs {

struct Tuning {
  int streams;            // 1 or 4, side by side, for a product of a few tokens
  bool bypasses_caches;   // weights that are read once do not displace what is in L2
  int64_t lead;           // bytes that fetching runs ahead
  int quantised_streams;  // the same for codes: 1, 2 or 4
  int64_t quantised_lead;
  bool groups;      // some tokens go over a group of rows at a time
  bool broadcasts;  // many tokens share a copy of the weights, where the instruction set has that way
};

inline Tuning tuning;

}  // namespace gs
