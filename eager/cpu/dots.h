// Dot products of tokens with weights stored [out, in]: a tile of four weight rows by several tokens, with
// vectors along the sum. Each output has one accumulator and one reduction, whatever the tile's token count.
#pragma once

#include "tensor.h"

namespace gs {

constexpr int kDotRows = 4, kDotTokens = kRegisters == 32 ? 6 : 3;

// How elements of type T enter a product: as bf16 pairs where the CPU multiplies those, else widened.
template <class T>
struct Operand {
  static constexpr bool kPairs = kHasPairDot && std::is_same_v<T, BF16>;
  static constexpr int64_t kCount = kPairs ? 2 * kLanes : kLanes, kBytes = kCount * sizeof(T);

  static INLINE Vec load(const void* address) { return kPairs ? read<Vec>(address) : gs::load<T>(address); }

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

// Copies tokens [first, first + count) of x into tiles laid out [step along the sum][token].
template <class T>
void pack_tiles(Vec* to, const Tensor& x, int64_t first, int64_t count) {
  using O = Operand<T>;
  int64_t depth = x.shape[1], steps = ceil_div(depth, O::kCount);
  int64_t whole = x.is_dense(1) ? depth / O::kCount : 0;
  for (int64_t token = 0; token < count; ++token) {
    int64_t tile = token / kDotTokens * kDotTokens, width = std::min<int64_t>(kDotTokens, count - tile);
    Vec* slot = to + tile * steps + token - tile;
    const char* row = x.at(first + token);
    for (int64_t step = 0; step < whole; ++step) slot[step * width] = O::load(row + step * O::kBytes);
    for (int64_t step = whole, k; (k = step * O::kCount) < depth; ++step)
      slot[step * width] = O::gather(row + k * x.stride[1], x.stride[1], std::min(O::kCount, depth - k));
  }
}

// Whether a tile fetches the weights that follow it, and if so whether they will be read only once.
enum class Fetch { none, kept, streamed };

struct Dots {
  const char* rows[kDotRows];
  int64_t depth;
  const char* upcoming;  // fetched in address order, which memory serves faster than four rows side by side
  const Vec* x;
  float* out;
  int64_t out_stride;
};

template <class T, int Tokens, Fetch How>
void dot_tile(const Dots& d) {
  using O = Operand<T>;
  Vec sums[Tokens][kDotRows] = {};
  const Vec* x = d.x;
  auto step = [&](auto weight) __attribute__((always_inline)) {
    // Whichever side is smaller stays in registers while the other streams past.
    if constexpr (Tokens < kDotRows) {
      Vec tokens[Tokens];
      UNROLL for (int t = 0; t < Tokens; ++t) tokens[t] = in_register(x[t]);
      UNROLL for (int r = 0; r < kDotRows; ++r) {
        Vec w = in_register(weight(r));
        UNROLL for (int t = 0; t < Tokens; ++t) sums[t][r] = O::multiply_add(w, tokens[t], sums[t][r]);
      }
    } else {
      Vec w[kDotRows];
      UNROLL for (int r = 0; r < kDotRows; ++r) w[r] = in_register(weight(r));
      UNROLL for (int t = 0; t < Tokens; ++t) {
        Vec token = in_register(x[t]);
        UNROLL for (int r = 0; r < kDotRows; ++r) sums[t][r] = O::multiply_add(w[r], token, sums[t][r]);
      }
    }
    x += Tokens;
  };
  const int64_t whole = d.depth / O::kCount * O::kBytes, left = d.depth % O::kCount;
  Vec tails[kDotRows];
  if (left)
    for (int r = 0; r < kDotRows; ++r) tails[r] = O::gather(d.rows[r] + whole, sizeof(T), left);
  for (int64_t offset = 0; offset < whole; offset += O::kBytes) {
    if (How != Fetch::none)
      UNROLL for (int line = 0; line < kDotRows * O::kBytes; line += 64)
          __builtin_prefetch(d.upcoming + kDotRows * offset + line, 0, How == Fetch::streamed ? 0 : 3);
    step([&](int r) { return O::load(d.rows[r] + offset); });
  }
  if (left) step([&](int r) { return tails[r]; });
  UNROLL for (int t = 0; t < Tokens; ++t)
      write(d.out + t * d.out_stride, sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]));
}

template <class T, Fetch How, int Tokens = kDotTokens>
INLINE void dots(const Dots& d, int64_t tokens) {
  if (tokens >= Tokens) dot_tile<T, Tokens, How>(d);
  else if constexpr (Tokens > 1) dots<T, How, Tokens - 1>(d, tokens);
}

}  // namespace gs
