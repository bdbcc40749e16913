// A few tokens times a tile of packed bf16 weights, whose layout is in ops/lossless.py. Each output takes its terms in
// the order of dots.h, so it has the same bits.
#pragma once

#include "dots.h"
#include "runtime/tuning.h"

namespace gs {

constexpr int kPackedRows = 8;
constexpr int64_t kPackedColumns = 32;
constexpr int kPackedTokens = kHasPairDot ? kFewTokens : 1;  // with more, memory is not the limit
constexpr int64_t kPackedPrefetchBytes = 1536;               // bytes that prefetching runs ahead in each plane

struct __attribute__((packed)) Patch {  // so it may lie at any address
  int64_t word;

  int64_t place() const { return word >> 16; }
};

struct PackedTile {
  const char* words;
  int64_t plane;   // bytes between a column's three words
  int64_t column;  // the tile's first, counted through all tiles
  int64_t depth;
  uint32_t lowest;
  const Patch *patch, *patches_end;  // from the tile's first on
};

// Each lane of `rows[i]` has one column of row i in its low half, and of row i + 4 in its high half.
struct RowPairs {
  Bits rows[4];
};

INLINE RowPairs unpack_columns(const char* words, int64_t plane, Bits lowest) {
  Bits w[3];
  UNROLL for (int i = 0; i < 3; ++i) {
    prefetch_into(tuning.cache_level, words + i * plane + kPackedPrefetchBytes);
    w[i] = read<Bits>(words + i * plane);
  }
  Bits fourth =
      (w[0] >> 11 & 0x000f000f) | (w[1] >> 7 & 0x00f000f0) | (w[2] >> 3 & 0x07000700) | (w[2] << 1 & 0x80008000);
  return {{(w[0] & 0x87ff87ff) + lowest, (w[1] & 0x87ff87ff) + lowest, (w[2] & 0x87ff87ff) + lowest, fourth + lowest}};
}

// The low or the high halves of the lanes of a and then b.
template <int High>
INLINE Vec halves_of(Bits a, Bits b) {
  using Both = uint16_t __attribute__((vector_size(4 * kLanes)));
  return [&]<int... L>(std::integer_sequence<int, L...>) {
    return (Vec)__builtin_shufflevector((Both)a, (Both)b, (2 * L + High)...);
  }(std::make_integer_sequence<int, 2 * kLanes>{});
}

// Calls `visit(step, half, rows)` for these steps of each four of the tile's rows, which are as dots.h takes them.
template <class Visit>
INLINE void unpack_steps(PackedTile& tile, int64_t step, int64_t end, Visit visit) {
  using O = Operand<BF16>;
  constexpr int kVectors = O::kCount / kLanes;  // of words, for one step
  const int64_t plane = tile.plane;
  const Bits lowest = Bits{} + tile.lowest * 0x00800080;
  const char* const words = tile.words;
  auto patched_column = [&] {
    return tile.patch < tile.patches_end ? tile.patch->place() / kPackedRows - tile.column : INT64_MAX;
  };
  auto unpack = [&](auto patch) __attribute__((always_inline)) {
    RowPairs w[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) w[v] =
        unpack_columns(words + (step * kVectors + v) * sizeof(Bits), plane, lowest);
    patch(w);
    Vec low[4], high[4];
    UNROLL for (int r = 0; r < 4; ++r) {
      Bits a = w[0].rows[r], b = w[kVectors - 1].rows[r];
      low[r] = O::kPairs ? halves_of<0>(a, b) : (Vec)(a << 16);
      high[r] = O::kPairs ? halves_of<1>(a, b) : (Vec)(a & 0xffff0000);
    }
    visit(step, 0, low);
    visit(step, 1, high);
  };
  for (; step < end; ++step) {
    for (int64_t stop = std::min(end, patched_column() / O::kCount); step < stop; ++step) unpack([](RowPairs*) {});
    if (step == end) break;
    unpack([&](RowPairs* w) {
      for (; patched_column() / O::kCount <= step; ++tile.patch) {
        uint64_t place = tile.patch->place(), row = place % kPackedRows, column = place / kPackedRows % O::kCount;
        write(reinterpret_cast<char*>(&w[column / kLanes].rows[row % 4]) + column % kLanes * 4 + row / 4 * 2,
              uint16_t(tile.patch->word));
      }
    });
  }
}

// The weights are rebuilt in registers. `x` has each token's elements in order, [step][token]: bf16 where the CPU
// multiplies pairs, and otherwise float32.
template <int Tokens = kPackedTokens>
void packed_tile(PackedTile& tile, const Vec* x, int64_t tokens, float* out, int64_t out_stride) {
  using O = Operand<BF16>;
  if constexpr (Tokens > 1)
    if (tokens < Tokens) return packed_tile<Tokens - 1>(tile, x, tokens, out, out_stride);
  const int64_t steps = tile.depth / O::kCount, slab = slab_steps(steps);
  for (int64_t begin = 0; begin < steps; begin += slab) {
    Vec sums[2][4] = {}, chains[2][Tokens] = {};
    auto add = [&](int64_t step, int half, auto& rows) __attribute__((always_inline)) {
      if constexpr (O::kChained) add_chained<BF16>(chains[half], rows, x + step * Tokens);
      else UNROLL for (int r = 0; r < 4; ++r) sums[half][r] = O::multiply_add(rows[r], x[step], sums[half][r]);
    };
    unpack_steps(tile, begin, std::min(begin + slab, steps), add);
    UNROLL for (int half = 0; half < 2; ++half) UNROLL for (int t = 0; t < Tokens; ++t) {
      Vec(&rows)[4] = sums[half];
#if defined(__AVX512F__)
      if constexpr (!O::kPairs)  // as `load_unordered` would have put them
        UNROLL for (Vec& sum : rows) sum =
            __builtin_shufflevector(sum, sum, 0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
#endif
      Four four = O::kChained ? sum_each_quarter(chains[half][t]) : sum_each(rows[0], rows[1], rows[2], rows[3]);
      float* total = out + t * out_stride + 4 * half;
      write(total, begin ? four + read<Four>(total) : four);
    }
  }
}

}  // namespace gs
