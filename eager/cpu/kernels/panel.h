// C += A B, for float32 A and C, and B of any dtype with dense rows. It serves both of attention's matmuls and
// weights stored [in, out]. Each element of C takes its terms one by one in order, so neither the tile it
// falls in nor the way the depth is cut into calls can change its bits.
#pragma once

#include "runtime/tensor.h"
#include "simd/lanes.h"

namespace gs {

// Memory that will be needed next, prefetched as fast as B is read. Four streams side by side come faster than one.
struct Upcoming {
  const char* streams[4];
  int64_t offset = 0;
};

struct Panel {
  float* c;  // rows must have room for whole vectors
  int64_t c_stride;
  const float* a;
  int64_t a_stride;
  const char* b;
  int64_t b_stride;  // in bytes
  int64_t rows, depth, columns;
  bool accumulate;  // false starts C from zero
  Upcoming* upcoming = nullptr;
  float factor = 1;  // multiplies the result, if the operands are bf16 pairs
};

// Types of B for a CPU that multiplies bf16 pairs. Each element of A is then a pair, and so is each of B's `Paired`.
// Of `TwoRows`, a step takes two rows of bf16, half of the stride apart.
enum class Paired : uint32_t {};
enum class TwoRows : uint16_t {};

// Up to a vector of B's columns, for one step.
template <class T, bool Partial, bool Tight = false>
INLINE Vec load_step(const char* b, int64_t stride, int64_t count) {
  if constexpr (std::is_same_v<T, Paired>) return load_step<float, Partial>(b, stride, count);
  else if constexpr (!std::is_same_v<T, TwoRows>) return Partial ? load<T>(b, count) : load<T, Tight>(b);
  else if constexpr (Partial) return (Vec)((Bits)load<BF16>(b, count) >> 16 | (Bits)load<BF16>(b + stride / 2, count));
  else return zip(read<Halves>(b), read<Halves>(b + stride / 2));
}

// Makes a float32 B of `count` dense rows of `depth` elements, which become its columns. Both of its sizes are rounded
// up to whole vectors.
template <class T>
void transpose_rows(float* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t count, int64_t depth) {
  for (int64_t row = 0; row < round_up(count, kLanes); row += 4)
    for (int64_t k = 0; k < depth; k += kLanes) {
      auto of = [&](int r) {
        const char* at = from + std::min(row + r, count - 1) * from_stride + k * sizeof(T);
        return k + kLanes <= depth ? load<T>(at) : load<T>(at, depth - k);
      };
      Vec a = of(0), b = of(1), c = of(2), d = of(3);
      Vec low[] = {pick<0, 4, 1, 5>(a, b), pick<0, 4, 1, 5>(c, d)};
      Vec high[] = {pick<2, 6, 3, 7>(a, b), pick<2, 6, 3, 7>(c, d)};
      Vec columns[] = {pick<0, 1, 4, 5>(low[0], low[1]), pick<2, 3, 6, 7>(low[0], low[1]),
                       pick<0, 1, 4, 5>(high[0], high[1]), pick<2, 3, 6, 7>(high[0], high[1])};
      UNROLL for (int quarter = 0; quarter < kQuarters; ++quarter) UNROLL for (int i = 0; i < 4; ++i)
          write(to + (k + 4 * quarter + i) * to_stride + row, quarter_of(columns[i], quarter));
    }
}

// What the first tile of rows prefetches meanwhile: nothing, `upcoming`, or the rows of B that follow these.
enum class PanelPrefetch { none, upcoming, next_rows };

constexpr int kPanelRows = 6, kPanelVectors = kRegisters / 8;

template <class T, int Rows, int Vectors, bool Partial, PanelPrefetch What>
void panel_tile(const Panel& p, int64_t row, int64_t column) {
  constexpr bool kPairs = std::is_same_v<T, Paired> || std::is_same_v<T, TwoRows>;
  constexpr int64_t kBytes = Vectors * kLanes * (kPairs ? 4 : sizeof(T));  // of B, in a step
  constexpr bool kTight = Rows * Vectors + std::min(Rows, Vectors) + 1 >= kRegisters;
  const int64_t a_stride = p.a_stride, b_stride = p.b_stride, c_stride = p.c_stride;
  float* const c = p.c + row * c_stride + column;
  const float *a = p.a + row * a_stride, *end = a + p.depth;
  const char* b = p.b + column * sizeof(T);
  Vec sums[Rows][Vectors];
  auto each = [&](auto visit) __attribute__((always_inline)) {
    UNROLL for (int r = 0; r < Rows; ++r) UNROLL for (int v = 0; v < Vectors; ++v) visit(r, v);
  };
  if (p.accumulate) each([&](int r, int v) { sums[r][v] = load(c + r * c_stride + v * kLanes); });
  else each([&](int r, int v) { sums[r][v] = Vec{}; });
  auto operand = [&](int v) __attribute__((always_inline)) {
    return in_register(load_step<T, Partial, kTight>(b + v * kLanes * sizeof(T), b_stride, p.columns - column));
  };
  // clang 16 crashes if it can see that the pairs are a broadcast.
  auto factor_of = [&](int r) __attribute__((always_inline)) {
    return kPairs ? in_register((Vec)(Bits{} + read<uint32_t>(a + r * a_stride))) : splat(a[r * a_stride]);
  };
  auto multiply_add = [](Vec factor, Vec x, Vec sum) __attribute__((always_inline)) {
    if constexpr (kPairs) return pair_dot(factor, x, sum);
    else return fma_in_order(factor, x, sum);
  };
  const int64_t ahead = p.depth * b_stride;
  auto step = [&]() __attribute__((always_inline)) {
    if constexpr (What == PanelPrefetch::next_rows)
      UNROLL for (int line = 0; line < kBytes; line += 64) __builtin_prefetch(b + ahead + line);
    // Whichever side is smaller stays in registers while the other streams past.
    if constexpr (Rows < Vectors) {
      Vec factors[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) factors[r] = factor_of(r);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Vec x = operand(v);
        UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = multiply_add(factors[r], x, sums[r][v]);
      }
    } else {
      Vec operands[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) operands[v] = operand(v);
      UNROLL for (int r = 0; r < Rows; ++r) {
        Vec factor = factor_of(r);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(factor, operands[v], sums[r][v]);
      }
    }
    ++a;
    b += b_stride;
  };
  if constexpr (!Partial && What != PanelPrefetch::next_rows) {
    constexpr bool kPrefetches = What == PanelPrefetch::upcoming;
    Upcoming next = kPrefetches ? *p.upcoming : Upcoming{};
    ROLLED while (end - a >= 4) {
      UNROLL for (const char* stream : next.streams) {
        UNROLL for (int line = 0; line < kBytes * kPrefetches; line += 64)
            __builtin_prefetch(stream + next.offset + line, 0, 2);
        step();
      }
      next.offset += kBytes;
    }
    if (kPrefetches) p.upcoming->offset = next.offset;
  }
  ROLLED while (a < end) step();
  if constexpr (kPairs) each([&](int r, int v) { sums[r][v] *= p.factor; });
  each([&](int r, int v) { store(c + r * c_stride + v * kLanes, sums[r][v]); });
}

template <class T, PanelPrefetch What, int Vectors, bool Partial = false, int Rows = kPanelRows>
INLINE void panel_strip(const Panel& p, int64_t column, int64_t row = 0) {
  for (; row + Rows <= p.rows; row += Rows)
    if (row == 0) panel_tile<T, Rows, Vectors, Partial, Partial ? PanelPrefetch::none : What>(p, row, column);
    else panel_tile<T, Rows, Vectors, Partial, PanelPrefetch::none>(p, row, column);
  if constexpr (Rows > 1)
    if (row < p.rows) panel_strip<T, What, Vectors, Partial, Rows - 1>(p, column, row);
}

template <class T, PanelPrefetch What = PanelPrefetch::none, int Vectors = kPanelVectors>
void multiply_panel(const Panel& p, int64_t column = 0) {
  if constexpr (Vectors == 2 && kPanelVectors == 2)  // half of the rows leave registers for twice the columns
    for (; p.rows <= kPanelRows / 2 && column + 4 * kLanes <= p.columns; column += 4 * kLanes)
      panel_strip<T, What, 4, false, kPanelRows / 2>(p, column);
  for (; column + Vectors * kLanes <= p.columns; column += Vectors * kLanes) panel_strip<T, What, Vectors>(p, column);
  if (column == p.columns) return;
  if constexpr (Vectors > 1) multiply_panel<T, What, Vectors / 2>(p, column);
  else panel_strip<T, What, 1, true>(p, column);
}

}  // namespace gs
