// Dot products of tokens with weights stored [out, in]: a tile of a few weight rows by a few tokens, with
// vectors along the sum. Each output has one accumulator and one reduction, whatever the tile's shape.
#pragma once

#include "tensor.h"

namespace gs {

constexpr int kDotRows = 4, kDotTokens = kRegisters == 32 ? 6 : 4;
constexpr int kFullRows = kRegisters == 32 ? 4 : 3;  // that the registers hold beside kDotTokens tokens

// How elements of type T enter a product: as bf16 pairs where the CPU multiplies those, else widened.
template <class T>
struct Operand {
  static constexpr bool kPairs = kHasPairDot && std::is_same_v<T, BF16>;
  static constexpr int64_t kCount = kPairs ? 2 * kLanes : kLanes, kBytes = kCount * sizeof(T);

  template <bool Tight = false>
  static INLINE Vec load(const void* address) {
    return kPairs ? read<Vec>(address) : gs::load<T, Tight>(address);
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

// Copies the tokens that `row_at` gives into tiles laid out [step along the sum][token].
template <class T, class RowAt>
void pack_tiles(Vec* to, RowAt row_at, int64_t count, int64_t depth) {
  using O = Operand<T>;
  int64_t steps = ceil_div(depth, O::kCount);
  for (int64_t token = 0; token < count; ++token) {
    int64_t tile = token / kDotTokens * kDotTokens, width = std::min<int64_t>(kDotTokens, count - tile);
    Vec* slot = to + tile * steps + token - tile;
    Strided row = row_at(token);
    int64_t whole = row.step == sizeof(T) ? depth / O::kCount : 0;
    for (int64_t step = 0; step < whole; ++step) slot[step * width] = O::load(row.data + step * O::kBytes);
    for (int64_t step = whole, k; (k = step * O::kCount) < depth; ++step)
      slot[step * width] = O::gather(row.data + k * row.step, row.step, std::min(O::kCount, depth - k));
  }
}

// Whether a tile fetches the weights that follow it, and if so whether they will be read only once. A `shared`
// fetch is this tile's part of what several tiles fetch between them. Rows that lie `apart` each fetch their own.
enum class Fetch { none, kept, streamed, shared, apart, apart_streamed };

// Where widening a weight takes a multiplier's turn, the first tile of tokens keeps a copy for the others.
enum class Source { weights, weights_to_copy, copy };

struct Dots {
  const char* rows[kDotRows];
  int64_t depth;
  const char* upcoming;  // fetched in address order, which memory serves faster than four rows side by side
  const Vec* x;
  float* out;  // with room for four in each row
  int64_t out_stride;
  int64_t fetch_step = 0;  // or, for rows that lie apart, how far ahead each fetches
  Vec* copy = nullptr;  // [step][row]
  // With a copy, a long sum goes in slabs, and its accumulators wait here in between.
  Vec* carry = nullptr;
  bool resumes = false, pauses = false;
};

template <class T, int Rows, int Tokens, Fetch How, Source From>
void dot_tile(const Dots& d) {
  using O = Operand<T>;
  Vec sums[Tokens][Rows] = {};
  if (From != Source::weights && d.resumes)
    UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int r = 0; r < Rows; ++r) sums[t][r] = d.carry[t * Rows + r];
  const Vec* x = d.x;
  Vec* copy = d.copy;
  auto step = [&](auto load) __attribute__((always_inline)) {
    auto weight = [&](int r) __attribute__((always_inline)) {
      if constexpr (From == Source::copy) return in_register(copy[r]);
      else if constexpr (From == Source::weights_to_copy) return copy[r] = in_register(load(r));
      else return in_register(load(r));
    };
    // Whichever side is smaller stays in registers while the other streams past.
    if constexpr (Tokens < Rows) {
      Vec tokens[Tokens];
      UNROLL for (int t = 0; t < Tokens; ++t) tokens[t] = in_register(x[t]);
      UNROLL for (int r = 0; r < Rows; ++r) {
        Vec w = weight(r);
        UNROLL for (int t = 0; t < Tokens; ++t) sums[t][r] = O::multiply_add(w, tokens[t], sums[t][r]);
      }
    } else {
      Vec w[Rows];
      UNROLL for (int r = 0; r < Rows; ++r) w[r] = weight(r);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        Vec token = in_register(x[t]);
        UNROLL for (int r = 0; r < Rows; ++r) sums[t][r] = O::multiply_add(w[r], token, sums[t][r]);
      }
    }
    x += Tokens;
    if (From != Source::weights) copy += Rows;
  };
  const int64_t whole = d.depth / O::kCount * O::kBytes, left = d.depth % O::kCount, fetch_step = d.fetch_step;
  const char *rows[Rows], *upcoming = d.upcoming;
  UNROLL for (int r = 0; r < Rows; ++r) rows[r] = d.rows[r];
  Vec tails[Rows];
  if (From != Source::copy && left)
    for (int r = 0; r < Rows; ++r) tails[r] = O::gather(d.rows[r] + whole, sizeof(T), left);
  for (int64_t offset = 0; offset < whole; offset += O::kBytes) {
    if (How == Fetch::shared) __builtin_prefetch(upcoming, 0, 2), upcoming += fetch_step;
    else if (How >= Fetch::apart)  // asking for each line several times was measured to be faster than asking once
      UNROLL for (int r = 0; r < Rows; ++r)
          __builtin_prefetch(rows[r] + offset + fetch_step, 0, How == Fetch::apart ? 3 : 0);
    else if (How != Fetch::none)
      UNROLL for (int line = 0; line < Rows * O::kBytes; line += 64)
          __builtin_prefetch(upcoming + Rows * offset + line, 0, How == Fetch::streamed ? 0 : 3);
    step([&](int r) { return O::template load<Rows * Tokens == 12>(rows[r] + offset); });
  }
  if (left) step([&](int r) { return tails[r]; });
  if (From != Source::weights && d.pauses)
    UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int r = 0; r < Rows; ++r) d.carry[t * Rows + r] = sums[t][r];
  else
    UNROLL for (int t = 0; t < Tokens; ++t)
        write(d.out + t * d.out_stride, sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][Rows - 1]));
}

template <class T, int Rows, Fetch How, Source From = Source::weights,
          int Tokens = Rows == kFullRows ? kDotTokens : kDotTokens - 1>
INLINE void dots(const Dots& d, int64_t tokens) {
  if (tokens >= Tokens) dot_tile<T, Rows, Tokens, How, From>(d);
  else if constexpr (Tokens > 1) dots<T, Rows, How, From, Tokens - 1>(d, tokens);
}

// kFullRows rows by more than one tile of tokens. With AVX2 widening is nearly free, so each tile does its own.
template <class T>
INLINE void dots_in_place(Dots d, int64_t tokens) {
  int64_t steps = ceil_div(d.depth, Operand<T>::kCount);
  d.fetch_step = ceil_div(kFullRows * Operand<T>::kBytes, ceil_div(tokens, kDotTokens));
  for (; tokens > 0; tokens -= kDotTokens) {
    dots<T, kFullRows, Fetch::shared>(d, tokens);
    d.x += kDotTokens * steps, d.out += kDotTokens * d.out_stride, d.upcoming += d.fetch_step * steps;
  }
}

constexpr int64_t kCopySteps = 768 / kLanes;  // at most, in a slab: its copy stays in L1 as the tokens stream past

// kFullRows rows, which need widening, by more than one tile of tokens.
template <class T>
void dots_by_copy(const Dots& all, int64_t tokens) {
  using O = Operand<T>;
  int64_t steps = ceil_div(all.depth, O::kCount), slab = ceil_div(steps, ceil_div(steps, kCopySteps));
  Dots d = all;
  d.fetch_step = ceil_div(kFullRows * O::kBytes, ceil_div(tokens, kDotTokens));
  for (int64_t step = 0; step < steps; step += slab) {
    d.depth = std::min(slab * O::kCount, all.depth - step * O::kCount);
    d.resumes = step > 0, d.pauses = step + slab < steps;
    for (int r = 0; r < kFullRows; ++r) d.rows[r] = all.rows[r] + step * O::kBytes;
    for (int64_t token = 0; token < tokens; token += kDotTokens) {
      int64_t count = std::min<int64_t>(kDotTokens, tokens - token);
      d.x = all.x + token * steps + step * count;
      d.out = all.out + token * all.out_stride, d.carry = all.carry + token * kFullRows;
      if (token == 0) dot_tile<T, kFullRows, kDotTokens, Fetch::shared, Source::weights_to_copy>(d);
      else dots<T, kFullRows, Fetch::shared, Source::copy>(d, count);
      d.upcoming += d.fetch_step * (d.depth / O::kCount);
    }
  }
}

}  // namespace gs
