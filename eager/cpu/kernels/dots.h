// Dot products of tokens with weights stored [out, in]: a tile of a few weight rows by a few tokens, with
// vectors along the sum. Each output has one accumulator and one reduction for each slab of the sum, and the slabs
// are added in order, whatever the tile's shape. The accumulator is a vector, or a quarter of one if it is chained.
#pragma once

#include "runtime/tensor.h"
#include "simd/lanes.h"

namespace gs {

// The tiles that the registers hold: for a few tokens, and for more.
constexpr int kDotRows = 4, kFewTokens = kRegisters == 32 ? 6 : 3;
constexpr int kFullRows = 3, kDotTokens = kRegisters / 4;
// With AVX2, a step's drafts would otherwise spill into a second tile, whose few sums wait for each other.
constexpr int kThinRows = 2, kThinTokens = kLanes == 8 ? 6 : 0;

constexpr int tokens_in_tile(int rows) {
  return rows == kDotRows ? kFewTokens : rows == kFullRows ? kDotTokens : kThinTokens;
}

// How elements of type T enter a matmul: as bf16 pairs where the CPU multiplies those, else widened.
template <class T>
struct Operand {
  static constexpr bool kPairs = kHasPairDot && std::is_same_v<T, BF16>;
  static constexpr int64_t kCount = kPairs ? 2 * kLanes : kLanes, kBytes = kCount * sizeof(T);
  // Whether a step's four quarters go into the same four lanes, one after another. broadcast.cpp can then read such
  // weights once, in order and in place. Weights that must be widened would gain nothing.
  static constexpr bool kChained = kQuarters == 4 && kBytes == sizeof(Vec);

  template <bool Tight = false>
  static INLINE Vec load(const void* address) {
    return kPairs ? read<Vec>(address) : load_unordered<T, Tight>(address);
  }

  static INLINE Vec gather(const char* address, int64_t step, int64_t count) {
    T elements[kCount] = {};
    for (int64_t i = 0; i < count; ++i) elements[i] = read<T>(address + i * step);
    return load(elements);
  }

  static INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
    if constexpr (kPairs) return pair_dot(a, b, c);
    else return fma(a, b, c);
  }
};

// One chained step of four rows for some tokens. Each token's sums hold one row in each quarter.
template <class T, int Tokens>
INLINE void add_chained(Vec (&sums)[Tokens], Vec (&rows)[kQuarters], const Vec* x) {
  transpose_quarters(rows);
  UNROLL for (int quarter = 0; quarter < kQuarters; ++quarter) UNROLL for (int t = 0; t < Tokens; ++t) sums[t] =
      Operand<T>::multiply_add(rows[quarter], load_quarter(reinterpret_cast<const Four*>(x + t) + quarter), sums[t]);
}

// With AVX2, widening a weight is nearly free. Elsewhere many tokens may share a widened copy, as in broadcast.cpp.
constexpr bool kCanBroadcast = kLanes != 8;
constexpr int64_t kMaxSlabSteps = 1024 / kLanes;  // a tile's copy of a slab stays in L1

// The steps in each slab of a sum but the last. Slabs set the order of the sum, so this depends on nothing else.
constexpr int64_t slab_steps(int64_t steps) {
  return kCanBroadcast ? ceil_div(steps, ceil_div(steps, kMaxSlabSteps)) : steps;
}

// Copies the tokens that `row_at` gives into tiles laid out [step along the sum][token].
template <class T, class RowAt>
void pack_tiles(Vec* to, RowAt row_at, int64_t count, int64_t depth) {
  using O = Operand<T>;
  const int64_t steps = ceil_div(depth, O::kCount), tile_tokens = count <= kThinTokens ? kThinTokens : kDotTokens;
  for (int64_t token = 0; token < count; ++token) {
    int64_t tile = token / tile_tokens * tile_tokens, width = std::min(tile_tokens, count - tile);
    Vec* slot = to + tile * steps + token - tile;
    Strided row = row_at(token);
    int64_t whole = row.step == sizeof(T) ? depth / O::kCount : 0;
    for (int64_t step = 0; step < whole; ++step) slot[step * width] = O::load(row.data + step * O::kBytes);
    for (int64_t step = whole, k; (k = step * O::kCount) < depth; ++step)
      slot[step * width] = O::gather(row.data + k * row.step, row.step, std::min(O::kCount, depth - k));
  }
}

// How a tile prefetches the weights that follow it.
enum class Prefetch {
  kept,      // the next tile's rows, into all the caches
  streamed,  // likewise, but past the outer caches, since they are read only once
  shared,    // this tile's part of what several tiles prefetch between them
  split,     // as `shared`, in several streams
  staged,    // as `shared`, and the next tile's rows from L2 into L1
  apart,     // the rows lie far apart, and each prefetches its own
  apart_streamed,
  apart_into_l2,
};

template <class T>
constexpr int kSplitStreams = Operand<T>::kBytes == 64 ? 4 : 2;

struct Dots {
  const char* rows[kDotRows];
  int64_t depth;
  const char* upcoming;  // prefetched in address order, which memory serves faster than four rows side by side
  const Vec* x;
  float* out;  // with room for four in each row
  int64_t out_stride;
  int64_t slab = 0;           // in steps
  int64_t prefetch_step = 0;  // or, for rows that lie apart, how far ahead each prefetches
  int64_t split = 0;          // bytes between streams, or from a row to the next tile's
  bool resumes = false;       // `out` holds the sums of earlier slabs
};

template <class T, int Rows, int Tokens, Prefetch How>
void dot_tile(const Dots& d) {
  using O = Operand<T>;
  constexpr int kLocality = How == Prefetch::apart_into_l2                    ? 2
                            : How == Prefetch::apart || How == Prefetch::kept ? 3
                                                                              : 0;
  const Vec* x = d.x;
  const int64_t whole = d.depth / O::kCount * O::kBytes, left = d.depth % O::kCount, prefetch_step = d.prefetch_step,
                split = d.split;
  const char *rows[Rows], *upcoming = d.upcoming;
  UNROLL for (int r = 0; r < Rows; ++r) rows[r] = d.rows[r];
  Vec tails[Rows];
  if (left)
    for (int r = 0; r < Rows; ++r) tails[r] = O::gather(d.rows[r] + whole, sizeof(T), left);
  for (int64_t begin = 0, is_last = false; !is_last; begin += d.slab * O::kBytes) {
    is_last = !kCanBroadcast || begin + d.slab * O::kBytes >= d.depth * int64_t(sizeof(T));
    Vec sums[Tokens][Rows] = {}, chains[Tokens] = {};
    auto step = [&](auto load) __attribute__((always_inline)) {
      if constexpr (O::kChained) {
        Vec w[Rows];
        UNROLL for (int r = 0; r < Rows; ++r) w[r] = in_register(load(r));
        add_chained<T>(chains, w, x);
      } else if constexpr (Tokens < Rows) {  // the smaller side stays in registers while the other streams past
        Vec tokens[Tokens];
        UNROLL for (int t = 0; t < Tokens; ++t) tokens[t] = in_register(x[t]);
        UNROLL for (int r = 0; r < Rows; ++r) {
          Vec w = in_register(load(r));
          UNROLL for (int t = 0; t < Tokens; ++t) sums[t][r] = O::multiply_add(w, tokens[t], sums[t][r]);
        }
      } else {
        Vec w[Rows];
        UNROLL for (int r = 0; r < Rows; ++r) w[r] = in_register(load(r));
        UNROLL for (int t = 0; t < Tokens; ++t) {
          Vec token = in_register(x[t]);
          UNROLL for (int r = 0; r < Rows; ++r) sums[t][r] = O::multiply_add(w[r], token, sums[t][r]);
        }
      }
      x += Tokens;
    };
    for (int64_t offset = begin, end = is_last ? whole : begin + d.slab * O::kBytes; offset < end;
         offset += O::kBytes) {
      if (How == Prefetch::shared) __builtin_prefetch(upcoming, 0, 2), upcoming += prefetch_step;
      else if (How == Prefetch::split) {
        UNROLL for (int stream = 0; stream < kSplitStreams<T>; ++stream)
            __builtin_prefetch(upcoming + stream * split, 0, 2);
        upcoming += prefetch_step;
      } else if (How == Prefetch::staged) {
        UNROLL for (int line = 0; line < Rows * O::kBytes / 2; line += 64) __builtin_prefetch(upcoming + line, 0, 2);
        UNROLL for (int r = 0; r < Rows; ++r) __builtin_prefetch(rows[r] + offset + split);
        upcoming += prefetch_step;
      } else if (How >=
                 Prefetch::apart)  // asking for each line several times was measured to be faster than asking once
        UNROLL for (int r = 0; r < Rows; ++r) __builtin_prefetch(rows[r] + offset + prefetch_step, 0, kLocality);
      else
        UNROLL for (int line = 0; line < Rows * O::kBytes; line += 64)
            __builtin_prefetch(upcoming + Rows * offset + line, 0, kLocality);
      step([&](int r) { return O::template load<Rows * Tokens == 12>(rows[r] + offset); });
    }
    if (is_last && left) step([&](int r) { return tails[r]; });
    const bool resumes = kCanBroadcast && (begin || d.resumes);
    float* out = d.out;
    const int64_t out_stride = d.out_stride;
    auto emit = [&](Four four) __attribute__((always_inline)) {
      if (resumes) {
        Four earlier = read<Four>(out);
        four += earlier;
        if (Rows < 4) four[3] = earlier[3];  // which is the next tile's
      }
      write(std::exchange(out, out + out_stride), four);
    };
    constexpr int kTogether = kQuarters == 4 && !O::kChained ? Tokens / 4 * 4 : 0;  // which takes fewer shuffles
    if constexpr (kTogether > 0) UNROLL for (int t = 0; t < kTogether; t += 4) {
        Vec folded[Rows];
        UNROLL for (int r = 0; r < Rows; ++r) folded[r] =
            fold_each(sums[t][r], sums[t + 1][r], sums[t + 2][r], sums[t + 3][r]);
        Vec totals = sum_quarters(folded[0], folded[1], folded[2], folded[Rows - 1]);
        UNROLL for (int quarter = 0; quarter < 4; ++quarter) emit(quarter_of(totals, quarter));
      }
    UNROLL for (int t = kTogether; t < Tokens; ++t) {
      if constexpr (O::kChained) emit(sum_each_quarter(chains[t]));
      else emit(sum_each(sums[t][0], sums[t][1], sums[t][std::min(2, Rows - 1)], sums[t][Rows - 1]));
    }
  }
}

// Chained weights come here for one token only, since broadcast.cpp is faster for more.
template <class T, int Rows, Prefetch How, int Tokens = Operand<T>::kChained ? 1 : tokens_in_tile(Rows)>
INLINE void dots(const Dots& d, int64_t tokens) {
  if (tokens >= Tokens) dot_tile<T, Rows, Tokens, How>(d);
  else if constexpr (Tokens > (Rows == kThinRows ? kDotTokens + 1 : 1)) dots<T, Rows, How, Tokens - 1>(d, tokens);
}

// kFullRows rows by more than one tile of tokens. Each tile widens the weights for itself.
template <class T>
INLINE void dots_in_place(Dots d, int64_t tokens) {
  int64_t steps = ceil_div(d.depth, Operand<T>::kCount);
  d.prefetch_step = ceil_div(kFullRows * Operand<T>::kBytes, ceil_div(tokens, kDotTokens));
  for (; tokens > 0; tokens -= kDotTokens) {
    dots<T, kFullRows, Prefetch::shared>(d, tokens);
    d.x += kDotTokens * steps;
    d.out += kDotTokens * d.out_stride;
    d.upcoming += d.prefetch_step * steps;
  }
}

// A group of rows, `stride` bytes apart, by some tiles of tokens. A slab of one such tile stays in L1 while all the
// rows pass it, and meanwhile the next group is prefetched.
template <class T, Prefetch How>
void dots_in_group(const Dots& all, int64_t rows, int64_t stride, int64_t tokens) {
  using O = Operand<T>;
  const int64_t steps = ceil_div(all.depth, O::kCount);
  Dots d = all;
  constexpr int kStreams = How == Prefetch::split ? kSplitStreams<T> : 1;
  d.split = How == Prefetch::split ? rows * stride / kStreams : kFullRows * stride;
  d.prefetch_step = ceil_div(kFullRows * O::kBytes, kStreams * ceil_div(tokens, kDotTokens));
  for (int64_t step = 0; step < steps; step += all.slab) {
    d.depth = std::min(all.slab * O::kCount, all.depth - step * O::kCount);
    d.resumes = step > 0;
    for (int64_t token = 0; token < tokens; token += kDotTokens) {
      int64_t count = std::min<int64_t>(kDotTokens, tokens - token);
      d.x = all.x + token * steps + step * count;
      for (int64_t row = 0; row < rows; row += kFullRows, d.upcoming += d.prefetch_step * (d.depth / O::kCount)) {
        for (int r = 0; r < kFullRows; ++r)
          d.rows[r] = all.rows[0] + std::min(row + r, rows - 1) * stride + step * O::kBytes;
        d.out = all.out + token * all.out_stride + row;
        dots<T, kFullRows, How>(d, count);
      }
    }
  }
}

}  // namespace gs
