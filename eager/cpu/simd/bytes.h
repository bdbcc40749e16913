// Products of bytes. Every path here gives the exact integer sums, so the choice between them changes no bit.
#pragma once

#include "lanes.h"

#if defined(__AVX2__)
#include <cpuid.h>
#endif

namespace gs {

INLINE Bytes low_bytes(Ints x) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // where the compiler would take them one by one
  __m256i firsts = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  return (Bytes)_mm_cvtsi128_si64(
      _mm_unpacklo_epi32(_mm256_castsi256_si128(firsts), _mm256_extracti128_si256(firsts, 1)));
#else
  return __builtin_convertvector(x, Bytes);
#endif
}

// The low 16 bits of each lane, with each four in the order 0, 2, 1, 3.
INLINE Halves crossed_halves(Ints x) { return __builtin_convertvector((Bits)pick<0, 2, 1, 3>((Vec)x, (Vec)x), Halves); }

// The scale at which the largest of `count` floats is 127, or NaN if any is NaN. x is padded with zeros to whole
// vectors.
INLINE float int8_scale(const float* x, int64_t count) {
  Ints largest = (Ints)splat(1e-30f);  // as integers, NaN is the largest magnitude
  for (int64_t i = 0; i < count; i += kLanes) largest = larger((Ints)load(x + i) & 0x7fffffff, largest);
  using Quarter = int32_t __attribute__((vector_size(16)));
  Quarter four = (Quarter)fold((Vec)largest, [](Four a, Four b) { return (Four)larger((Quarter)a, (Quarter)b); });
  return std::bit_cast<float>(larger(larger(four[0], four[2]), larger(four[1], four[3]))) / 127;
}

// The nearest integers, ties to even, for values below 2^22. NaN gives 0.
INLINE Ints nearest(Vec x) {
  constexpr float kRounder = 0x1.8p23f;
  return ((Ints)(x + kRounder) - (Ints)splat(kRounder)) & (x == x);
}

// Whether one instruction multiplies four pairs of bytes in each lane. Without AVX2, other code stands in for it.
INLINE bool has_quad_dot() {
#if defined(__AVX512F__)
  return __builtin_cpu_supports("avx512vnni");
#elif defined(__AVX2__)
  static const bool has_avx_vnni = [] {  // older clangs cannot be asked for it by name
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  }();
  return has_avx_vnni;
#else
  return true;
#endif
}

#if defined(__aarch64__)
constexpr bool kSignedCodes = true;
#else
constexpr bool kSignedCodes = false;
#endif

// Adds to each lane the products of its four codes, which are unsigned unless `kSignedCodes`, with its four signed
// bytes. VNNI is written out, so that one build serves the CPUs with it and those without.
INLINE Ints quad_dot(Ints sum, Bits codes, Ints signed_bytes) {
#if defined(__AVX512F__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(signed_bytes));
#elif defined(__AVX2__)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(signed_bytes));
#elif defined(__ARM_FEATURE_DOTPROD)
  sum = vdotq_s32(sum, (int8x16_t)codes, (int8x16_t)signed_bytes);
#elif defined(__aarch64__)
  int8x16_t a = (int8x16_t)codes, b = (int8x16_t)signed_bytes;  // b is never -128, so a pair's sum fits 16 bits
  sum = vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
  UNROLL for (int shift = 0; shift < 32; shift += 8) sum +=
      (Ints)(codes >> shift & 255) * ((Ints)((Bits)signed_bytes << (24 - shift)) >> 24);
#endif
  return sum;
}

// Each byte of `codes`, which is below 16, picks one of the table's. The table is the same in each quarter.
INLINE Bits look_up(Bits table, Bits codes) {
#if defined(__AVX512F__)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
#elif defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)codes);
#elif defined(__aarch64__)
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)codes);
#else
  using Each = uint8_t __attribute__((vector_size(16)));
  Each picked;
  for (int i = 0; i < 16; ++i) picked[i] = ((Each)table)[((Each)codes)[i]];
  return (Bits)picked;
#endif
}

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

#if defined(__AVX2__)
// In each half of each lane, the sum of two products of an unsigned byte with a signed one. It saturates.
INLINE Shorts byte_products(Bits unsigned_bytes, Ints signed_bytes) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)signed_bytes);
#else
  return (Shorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)signed_bytes);
#endif
}

// In each lane, the sum of the products of its two halves.
INLINE Ints half_products(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
}
#else
Shorts byte_products(Bits unsigned_bytes, Ints signed_bytes);
Ints half_products(Shorts a, Shorts b);
#endif

INLINE Ints join_halves(Ints halves, int16_t factor) { return half_products((Shorts)halves, Shorts{} + factor); }

// `in_register`, for any type of vector.
template <class V>
INLINE V keep_in_register(V x) {
  return (V)in_register((Vec)x);
}

}  // namespace gs
