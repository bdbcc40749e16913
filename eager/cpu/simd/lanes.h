// Work across the lanes of a vector: shuffles, and sums whose order is fixed.
#pragma once

#include "vec.h"

namespace gs {

// Combines the 128-bit quarters of x, in the one order that all sums use.
template <class Combine>
INLINE Four fold(Vec x, Combine combine) {
#if defined(__AVX512F__)
  Four a = __builtin_shufflevector(x, x, 0, 1, 2, 3), b = __builtin_shufflevector(x, x, 4, 5, 6, 7);
  Four c = __builtin_shufflevector(x, x, 8, 9, 10, 11), d = __builtin_shufflevector(x, x, 12, 13, 14, 15);
  return combine(combine(a, c), combine(b, d));
#elif defined(__AVX2__)
  return combine(__builtin_shufflevector(x, x, 0, 1, 2, 3), __builtin_shufflevector(x, x, 4, 5, 6, 7));
#else
  (void)combine;
  return x;
#endif
}

template <class Combine>
INLINE float reduce(Vec x, Combine combine) {
  Four four = fold(x, combine);
  return combine(combine(four[0], four[2]), combine(four[1], four[3]));
}

// Within each quarter, picks lanes I0 to I3, where 0 to 3 are those of a and 4 to 7 those of b.
template <int I0, int I1, int I2, int I3>
INLINE Vec pick(Vec a, Vec b) {
  constexpr int pattern[] = {I0, I1, I2, I3};
  return [&]<int... L>(std::integer_sequence<int, L...>) {
    return __builtin_shufflevector(a, b, (L / 4 * 4 + pattern[L % 4] % 4 + pattern[L % 4] / 4 * kLanes)...);
  }(std::make_integer_sequence<int, kLanes>{});
}

// The even lanes of a and then b, and the odd ones.
INLINE std::pair<Vec, Vec> unzip(Vec a, Vec b) {
  return [&]<int... L>(std::integer_sequence<int, L...>) {
    return std::pair<Vec, Vec>{__builtin_shufflevector(a, b, (2 * L)...),
                               __builtin_shufflevector(a, b, (2 * L + 1)...)};
  }(std::make_integer_sequence<int, kLanes>{});
}

// Each lane gets an element of `low` and one of `high`.
INLINE Vec zip(Halves low, Halves high) {
  return [&]<int... L>(std::integer_sequence<int, L...>) {
    return (Vec)__builtin_shufflevector(low, high, (L / 2 + L % 2 * kLanes)...);
  }(std::make_integer_sequence<int, 2 * kLanes>{});
}

constexpr int kQuarters = kLanes / 4;  // of 128 bits

INLINE Four quarter_of(Vec x, int quarter) {
  return Four{x[4 * quarter], x[4 * quarter + 1], x[4 * quarter + 2], x[4 * quarter + 3]};
}

// Four floats, in each quarter.
INLINE Vec load_quarter(const void* address) {
#if defined(__AVX512F__)
  return _mm512_maskz_broadcast_f32x4(0xffff, read<Four>(address));
#else
  return read<Vec>(address);  // AVX2 never comes here: see kCanBroadcast
#endif
}

// Lane i of each quarter gets the sum of that quarter of the i-th vector.
INLINE Vec sum_quarters(Vec a, Vec b, Vec c, Vec d) {
  Vec ab = pick<0, 4, 1, 5>(a, b) + pick<2, 6, 3, 7>(a, b);
  Vec cd = pick<0, 4, 1, 5>(c, d) + pick<2, 6, 3, 7>(c, d);
  return pick<0, 1, 4, 5>(ab, cd) + pick<2, 3, 6, 7>(ab, cd);
}

#if defined(__AVX512F__)
// Quarter j of the i-th vector becomes quarter i of the j-th.
INLINE void transpose_quarters(Vec (&x)[4]) {
  auto pairs = []<int Pattern>(Vec a, Vec b) { return _mm512_maskz_shuffle_f32x4(0xffff, a, b, Pattern); };
  auto even = [&](Vec a, Vec b) { return pairs.template operator()<0x88>(a, b); };
  auto odd = [&](Vec a, Vec b) { return pairs.template operator()<0xdd>(a, b); };
  Vec y[] = {even(x[0], x[1]), odd(x[0], x[1]), even(x[2], x[3]), odd(x[2], x[3])};
  x[0] = even(y[0], y[2]);
  x[1] = even(y[1], y[3]);
  x[2] = odd(y[0], y[2]);
  x[3] = odd(y[1], y[3]);
}

// Quarter i gets the sum, in order, of the quarters of the i-th vector.
INLINE Vec fold_each(Vec a, Vec b, Vec c, Vec d) {
  Vec x[] = {a, b, c, d};
  transpose_quarters(x);
  return x[0] + x[1] + x[2] + x[3];
}

// The sum of each quarter, with the bits of `sum_quarters`.
INLINE Four sum_each_quarter(Vec x) {
  x += pick<2, 3, 0, 1>(x, x);
  x += pick<1, 0, 3, 2>(x, x);
  return __builtin_shufflevector(x, x, 0, 4, 8, 12);
}
#else
Four sum_each_quarter(Vec x);
Vec fold_each(Vec a, Vec b, Vec c, Vec d);
INLINE void transpose_quarters(Vec (&)[kQuarters]) {}
#endif

// The sums of four vectors. Each has the same bits whichever of the four places it is given in. With AVX-512, the
// quarters are first added in order.
INLINE Four sum_each(Vec a, Vec b, Vec c, Vec d) {
#if defined(__AVX512F__)
  return sum_each_quarter(fold_each(a, b, c, d));
#else
  return fold(sum_quarters(a, b, c, d), add);
#endif
}

}  // namespace gs
