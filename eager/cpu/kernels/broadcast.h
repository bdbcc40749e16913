// Many tokens times weights stored [out, in], with the bits of dots.h. A vector holds one quarter of a step for each of
// several tokens, and that quarter of a weight row is broadcast against it. So a tile goes over a slab once for each
// quarter, takes fewer bytes from L2 for each product, and has far less to sum across lanes.
#pragma once

#include "dots.h"
#include "piece.h"

namespace gs {

constexpr int kBroadcastRows = 4, kBroadcastVectors = kRegisters == 32 ? 5 : 2;
constexpr int64_t kBroadcastTokens = kBroadcastVectors * kQuarters;
constexpr int64_t kCarriedColumns = 512;  // columns whose partial sums are kept between slabs
constexpr int64_t kFinishedColumns = 64;

// The most tokens in a block. One slab of them stays in L2, and all of them in L3.
constexpr int64_t broadcast_block(int64_t steps) {
  int64_t max_tokens = std::min((480 << 10) / slab_steps(steps), (4 << 20) / steps) / int64_t(sizeof(Vec));
  return std::clamp<int64_t>(max_tokens / kBroadcastTokens, 2, 256 / kBroadcastTokens) * kBroadcastTokens;
}

// Visits each slab as its first step and its number of steps.
template <class T, class Visit>
INLINE void each_slab(int64_t depth, Visit visit) {
  int64_t steps = ceil_div(depth, Operand<T>::kCount), slab = slab_steps(steps);
  for (int64_t first = 0; first < steps; first += slab) visit(first, std::min(slab, steps - first));
}

// Lays the tokens out [slab][tile][quarter][step][vector]. The last vector is filled up with its last token.
template <class T>
void pack_quarters(const Piece& piece) {
  using O = Operand<T>;
  const int64_t depth = piece.plan.depth(), vectors = ceil_div(piece.count, kQuarters);
  for (int64_t vector = 0; vector < vectors; ++vector) {
    Strided rows[kQuarters];
    for (int i = 0; i < kQuarters; ++i) rows[i] = piece.input(std::min(vector * kQuarters + i, piece.count - 1));
    int64_t tile = vector / kBroadcastVectors * kBroadcastVectors;
    int64_t width = std::min<int64_t>(kBroadcastVectors, vectors - tile);
    int64_t whole = rows[0].step == sizeof(T) ? depth / O::kCount : 0;
    each_slab<T>(depth, [&](int64_t first, int64_t steps) {
      Vec* to = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]) + (first * vectors + tile * steps) * kQuarters +
                vector - tile;
      for (int64_t step = first; step < first + steps; ++step, to += width) {
        Vec x[kQuarters];
        int64_t k = step * O::kCount;
        if (step < whole) UNROLL for (int i = 0; i < kQuarters; ++i) x[i] = O::load(rows[i].data + step * O::kBytes);
        else
          for (int i = 0; i < kQuarters; ++i)
            x[i] = O::gather(rows[i].data + k * rows[i].step, rows[i].step, std::min(O::kCount, depth - k));
        transpose_quarters(x);
        UNROLL for (int quarter = 0; quarter < kQuarters; ++quarter) to[quarter * steps * width] = x[quarter];
      }
    });
  }
}

struct Broadcast {
  const Vec* x;
  const Vec* copy;  // of the weights, [step][row]
  int64_t steps;
  Vec* carry;            // for each vector: a quarter holds one token's sums over the slabs so far
  bool resumes;          // from `carry`
  float* out;            // [token][kFinishedColumns], in the last slab
  const char* upcoming;  // the next tile's rows of weights, which this one prefetches
  int64_t row_stride, prefetch_step;
};

template <class T, int Vectors>
void broadcast_tile(Broadcast& b) {
  Vec sums[Vectors][kBroadcastRows], earlier[Vectors][kBroadcastRows];
  auto each = [&](auto visit) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < Vectors; ++v) UNROLL for (int r = 0; r < kBroadcastRows; ++r) visit(v, r);
  };
  const Vec* x = b.x;
  const int64_t prefetch_step = b.prefetch_step;
  ROLLED for (int quarter = 0; quarter < kQuarters; ++quarter) {
    each([&](int v, int r) { sums[v][r] = Vec{}; });
    const char* w = reinterpret_cast<const char*>(b.copy) + quarter * sizeof(Four);
    const char* upcoming = b.upcoming + quarter * (kBroadcastRows / kQuarters) * b.row_stride;
    const int64_t row_stride = b.row_stride;
    ROLLED for (const Vec* end = x + b.steps * Vectors; x < end; x += Vectors, w += kBroadcastRows * sizeof(Vec)) {
      UNROLL for (int r = 0; r < kBroadcastRows / kQuarters; ++r) __builtin_prefetch(upcoming + r * row_stride, 0, 2);
      upcoming += prefetch_step;
      Vec weights[kBroadcastRows];
      UNROLL for (int r = 0; r < kBroadcastRows; ++r) weights[r] = in_register(load_quarter(w + r * sizeof(Vec)));
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Vec tokens = in_register(x[v]);
        UNROLL for (int r = 0; r < kBroadcastRows; ++r) sums[v][r] =
            Operand<T>::multiply_add(weights[r], tokens, sums[v][r]);
      }
    }
    if (quarter > 0) each([&](int v, int r) { sums[v][r] = earlier[v][r] + sums[v][r]; });
    if (quarter + 1 < kQuarters) each([&](int v, int r) { earlier[v][r] = sums[v][r]; });
  }
  UNROLL for (int v = 0; v < Vectors; ++v) {
    Vec total = sum_quarters(sums[v][0], sums[v][1], sums[v][2], sums[v][3]);
    if (b.resumes) total = b.carry[v] + total;
    if (!b.out) b.carry[v] = total;
    else
      UNROLL for (int t = 0; t < kQuarters; ++t)
          write(b.out + (v * kQuarters + t) * kFinishedColumns, quarter_of(total, t));
  }
  b.x = x;
  b.carry += Vectors;
  b.upcoming += prefetch_step * b.steps;
  if (b.out) b.out += Vectors * kQuarters * kFinishedColumns;
}

template <class T, int Vectors = kBroadcastVectors>
INLINE void broadcast_tiles(Broadcast& b, int64_t vectors) {
  for (; vectors >= Vectors; vectors -= Vectors) broadcast_tile<T, Vectors>(b);
  if constexpr (Vectors > 1) broadcast_tiles<T, Vectors - 1>(b, vectors);
}

// Copies one slab of a tile's rows. Rows past the piece's end repeat its last.
template <class T>
INLINE void copy_slab(Vec* copy, const Piece& piece, int64_t row, int64_t first, int64_t steps) {
  using O = Operand<T>;
  const int64_t depth = piece.plan.depth(), whole = std::min(steps, depth / O::kCount - first);
  const char* from[kBroadcastRows];
  for (int r = 0; r < kBroadcastRows; ++r)
    from[r] = piece.weight.matrix.at(std::min(row + r, piece.end - 1)) + first * O::kBytes;
  for (int64_t offset = 0; offset < whole * O::kBytes; offset += O::kBytes)
    UNROLL for (int r = 0; r < kBroadcastRows; ++r, ++copy) copy[0] = O::load(from[r] + offset);
  if (whole < steps)
    for (const char* each : from) *copy++ = O::gather(each + whole * O::kBytes, sizeof(T), depth % O::kCount);
}

template <class T>
void multiply_by_broadcast(const Piece& piece) {
  using O = Operand<T>;
  const Tensor& matrix = piece.weight.matrix;
  const int64_t depth = piece.plan.depth(), vectors = ceil_div(piece.count, kQuarters);
  const int64_t prefetch_step = ceil_div(O::kBytes, ceil_div(vectors, kBroadcastVectors));
  const Vec* tokens = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  Vec copy[kMaxSlabSteps * kBroadcastRows];
  for (int64_t strip = piece.begin; strip < piece.end; strip += kCarriedColumns) {
    const int64_t end = std::min(strip + kCarriedColumns, piece.end);
    each_slab<T>(depth, [&](int64_t first, int64_t steps) {
      const bool is_last = (first + steps) * O::kCount >= depth;
      const char* after = is_last ? matrix.at(end) : matrix.at(strip) + (first + steps) * O::kBytes;
      const Vec* x = tokens + first * vectors * kQuarters;
      Vec* carry = piece.worker[piece.plan.carry];
      for (int64_t part = strip; part < end; part += kFinishedColumns) {
        const int64_t width = std::min(kFinishedColumns, end - part);
        for (int64_t token = 0; is_last && token < piece.count; ++token) piece.prefetch_output(token, part, width);
        for (int64_t row = part; row < part + width; row += kBroadcastRows) {
          copy_slab<T>(copy, piece, row, first, steps);
          int64_t next = row + kBroadcastRows;
          const char* upcoming = next < end ? matrix.at(next) + first * O::kBytes : after;
          float* out = is_last ? sums + row - part : nullptr;
          Broadcast b{.x = x,
                      .copy = copy,
                      .steps = steps,
                      .carry = carry,
                      .resumes = first > 0,
                      .out = out,
                      .upcoming = upcoming,
                      .row_stride = matrix.stride[0],
                      .prefetch_step = prefetch_step};
          broadcast_tiles<T>(b, vectors);
          carry = b.carry;
        }
        if (is_last) piece.finish(sums, kFinishedColumns, part, width);
      }
    });
  }
}

}  // namespace gs
