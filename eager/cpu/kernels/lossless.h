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

template <bool Prefetches>
INLINE RowPairs unpack_columns(const char* words, int64_t plane, Bits lowest) {
  Bits w[3];
  UNROLL for (int i = 0; i < 3; ++i) {
    if (Prefetches) prefetch_into(tuning.cache_level, words + i * plane + kPackedPrefetchBytes);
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

// Calls `visit(step, row, weights)` for these steps of each of the tile's rows, with the weights as dots.h takes them.
template <bool Prefetches, class Visit>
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
        unpack_columns<Prefetches>(words + (step * kVectors + v) * sizeof(Bits), plane, lowest);
    patch(w);
    UNROLL for (int r = 0; r < 4; ++r) {
      Bits a = w[0].rows[r], b = w[kVectors - 1].rows[r];
      visit(step, r, O::kPairs ? halves_of<0>(a, b) : (Vec)(a << 16));
      visit(step, r + 4, O::kPairs ? halves_of<1>(a, b) : (Vec)(a & 0xffff0000));
    }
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

// For one token, the weights are rebuilt in registers. `x` has the token's elements in order: bf16 where the CPU
// multiplies pairs, and otherwise float32.
inline void packed_tile(PackedTile& tile, const Vec* x, float* out) {
  using O = Operand<BF16>;
  const int64_t steps = tile.depth / O::kCount, slab = slab_steps(steps);
  for (int64_t begin = 0; begin < steps; begin += slab) {
    Vec sums[kPackedRows] = {};
    auto add = [&](int64_t step, int row, Vec weights) __attribute__((always_inline)) {
      sums[row] = O::multiply_add(weights, x[step], sums[row]);
    };
    unpack_steps<true>(tile, begin, std::min(begin + slab, steps), add);
#if defined(__AVX512F__)
    if constexpr (!O::kPairs)  // as `load_unordered` would have put them
      UNROLL for (Vec& sum : sums) sum =
          __builtin_shufflevector(sum, sum, 0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15);
#endif
    UNROLL for (int r = 0; r < kPackedRows; r += 4) {
      Four four = sum_each(sums[r], sums[r + 1], sums[r + 2], sums[r + 3]);
      write(out + r, begin ? four + read<Four>(out + r) : four);
    }
  }
}

// For several tokens, the registers cannot hold the sums of all the rows. So a slab takes several passes, each of which
// rebuilds one or two of the four pairs of rows, and prefetches its share of the next slab.
template <int Tokens = kPackedTokens>
void packed_tile(PackedTile& tile, const Vec* x, int64_t tokens, float* out, int64_t out_stride) {
  using O = Operand<BF16>;
  if constexpr (Tokens > 2)
    if (tokens < Tokens) return packed_tile<Tokens - 1>(tile, x, tokens, out, out_stride);
  constexpr int kRowPairs = Tokens > 4 ? 1 : 2, kPasses = 4 / kRowPairs;
  constexpr int64_t kStepBytes = O::kCount * sizeof(uint32_t);  // in each plane
  const int64_t steps = tile.depth / O::kCount, slab = slab_steps(steps), plane = tile.plane;
  for (int64_t begin = 0; begin < steps; begin += slab) {
    const int64_t end = std::min(begin + slab, steps);
    const Patch* const first_patch = tile.patch;
    const char* upcoming = tile.words + end * kStepBytes;
    auto pass = [&]<int Pass>() {
      Vec sums[Tokens][4] = {};
      auto add = [&](int64_t step, int row, Vec weights) __attribute__((always_inline)) {
        if (row < 3) __builtin_prefetch(upcoming + row * plane);
        if (row == 3) upcoming += kStepBytes / kPasses;
        if (row % 4 / kRowPairs != Pass) return;
        const int place = row % kRowPairs + row / 4 * 2;
        UNROLL for (int t = 0; t < Tokens; ++t) sums[t][place] =
            O::multiply_add(weights, x[step * Tokens + t], sums[t][place]);
      };
      tile.patch = first_patch;
      unpack_steps<false>(tile, begin, end, add);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        Four four = sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]);
        UNROLL for (int place = 0; place < 4; ++place) {
          if (place % 2 >= kRowPairs) continue;
          float& total = out[t * out_stride + kRowPairs * Pass + place % 2 + place / 2 * 4];
          total = begin ? four[place] + total : four[place];
        }
      }
    };
    pass.template operator()<0>(), pass.template operator()<1>();
    if constexpr (kPasses == 4) pass.template operator()<2>(), pass.template operator()<3>();
  }
}

}  // namespace gs
