// What the planning of a matmul needs of broadcast.cpp, and what that shares with the dot products.
#pragma once

#include "dots.h"
#include "piece.h"

namespace gs {

// The sizes of a tile, and of what surrounds it.
struct BroadcastShape {
  int rows, vectors;
  int64_t finished_columns;  // together
  int64_t slab_bytes;        // the most for one slab of a block's tokens, which stays in L2

  constexpr int64_t tokens() const { return vectors * kQuarters; }
  constexpr int fours() const { return (rows + 3) / 4; }
  constexpr int64_t carried_columns() const { return 8 * finished_columns; }  // whose sums are kept between slabs

  // The most tokens in a block. All of their slabs stay in L3.
  constexpr int64_t max_block(int64_t steps) const {
    int64_t max_tokens = std::min(slab_bytes / slab_steps(steps), (4 << 20) / steps) / int64_t(sizeof(Vec));
    return std::clamp<int64_t>(max_tokens / tokens(), 2, 256 / tokens()) * tokens();
  }
};

constexpr BroadcastShape broadcast_shape(bool is_chained) {
  return is_chained ? BroadcastShape{6, 4, 96, 512 << 10} : BroadcastShape{4, kRegisters == 32 ? 5 : 2, 64, 480 << 10};
}

constexpr int64_t kFinishedStride = broadcast_shape(true).finished_columns + kLanes;

void pack_for_broadcast(const Piece& piece);
void multiply_by_broadcast(const Piece& piece);

// Calls `body` with a value of the type in which the tokens or the weight, whichever has `dtype`, are loaded.
template <class Body>
INLINE void with_operand(const Matmul& matmul, const Weight& weight, Dtype dtype, Body body) {
  if (weight.matrix.dtype != matmul.x.dtype && dtype == Dtype::bf16) body(WideBF16{});
  else with_type(dtype, body);
}

inline bool is_chained(const Matmul& matmul, const Weight& weight) {
  bool found = false;
  with_operand(matmul, weight, weight.matrix.dtype, [&]<class T>(T) { found = Operand<T>::kChained; });
  return found;
}

}  // namespace gs
