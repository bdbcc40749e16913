// The vector primitives that every kernel is written in, for each instruction set.
// Loads and stores take any address: memory-mapped weights need not be aligned even to their element.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")

namespace gs {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint64_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));
using Four = float __attribute__((vector_size(16)));

enum class BF16 : uint16_t {};
enum class F16 : uint16_t {};

constexpr float kInf = std::numeric_limits<float>::infinity();

template <class T>
INLINE T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

INLINE Vec splat(float x) { return x - Vec{}; }

INLINE Ints lane_index() {
  return
      []<int... I>(std::integer_sequence<int, I...>) { return Ints{I...}; }(std::make_integer_sequence<int, kLanes>{});
}

// The first `count` lanes of x, and `rest` in the others.
INLINE Vec first(Vec x, int64_t count, float rest) {
  return count >= kLanes ? x : lane_index() < int32_t(count) ? x : splat(rest);
}

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// As `fma`, in place and in the order of the source. An unrolled tile that fills the registers would otherwise spill.
INLINE Vec fma_in_order(Vec a, Vec b, Vec sum) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fma(a, b, sum);
#endif
}

#if defined(__AVX512F__)
enum class WideBF16 : uint16_t {};  // bf16 in a matmul with another type, for which it must be widened in order
#else
using WideBF16 = BF16;
#endif

#if defined(__AVX512BF16__)
constexpr bool kHasPairDot = true;
// Each lane of a and b holds two bf16 numbers; adds both products to the lane of c.
INLINE Vec pair_dot(Vec a, Vec b, Vec c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#else
constexpr bool kHasPairDot = false;
Vec pair_dot(Vec a, Vec b, Vec c);
#endif

// Keeps a loaded vector in a register; otherwise the compiler reloads it for each use.
INLINE Vec in_register(Vec x) {
#if defined(__AVX2__)
  asm("" : "+v"(x));
#endif
  return x;
}

// As `in_register`, and the compiler keeps all such values in the order of the source.
INLINE Ints in_order(Ints x) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

// One bit for each lane in which a comparison held.
INLINE uint32_t lanes_set(Ints mask) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)mask);
#else
  Ints bits = mask & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Each even lane times the next.
INLINE Words products_of_halves(Bits x) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_mul_epu32(0xff, (__m512i)x, (__m512i)((Words)x >> 32));
#elif defined(__AVX2__)
  return (Words)_mm256_mul_epu32((__m256i)x, (__m256i)((Words)x >> 32));
#else
  return ((Words)x & 0xffffffff) * ((Words)x >> 32);
#endif
}

INLINE Bits extend(Halves h) {
#if defined(__AVX512F__)
  return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)h);
#elif defined(__AVX2__)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)h);
#else
  return __builtin_convertvector(h, Bits);
#endif
}

template <class T>
  requires std::is_same_v<T, BF16> || std::is_same_v<T, WideBF16>
INLINE Vec widen(Halves h, T) {
  return (Vec)(extend(h) << 16);
}

// In the low half of each lane.
INLINE Bits nearest_bf16(Vec x) {
  Bits bits = (Bits)x;
  return (x == x ? bits + 0x7fff + ((bits >> 16) & 1) : Bits{} + 0x7fc00000) >> 16;
}

INLINE Halves narrow(Vec x, BF16) { return __builtin_convertvector(nearest_bf16(x), Halves); }

INLINE Vec widen(Halves h, F16) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)h);
#elif defined(__aarch64__)
  return vcvt_f32_f16((float16x4_t)h);
#else
  Ints magnitude = (Ints)(extend(h) & 0x7fff);
  Ints normal = (magnitude << 13) + (magnitude >= 0x7c00 ? Ints{} + (224 << 23) : Ints{} + (112 << 23));
  Ints subnormal = (Ints)(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  return (Vec)((Bits)(magnitude < 0x400 ? subnormal : normal) | (extend(h) >> 15 << 31));
#endif
}

INLINE Halves narrow(Vec x, F16) {
#if defined(__AVX512F__)
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Halves)vcvt_f16_f32(x);
#else
  Bits magnitude = (Bits)x & 0x7fffffff;
  Bits normal = (magnitude - (112 << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so this addition does the rounding.
  Bits subnormal = (Bits)((Vec)magnitude + 0.5f) - (Bits)splat(0.5f);
  Bits half = (Vec)magnitude < 0x1p-14f ? subnormal : (Vec)magnitude < 65520.0f ? normal : Bits{} + 0x7c00;
  return __builtin_convertvector((x == x ? half : Bits{} + 0x7e00) | ((Bits)x >> 31 << 15), Halves);
#endif
}

INLINE Ints whole_bytes(Bytes codes) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)codes);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128((int64_t)codes));
#else
  return __builtin_convertvector(codes, Ints);
#endif
}

INLINE Vec widen(Bytes codes) { return __builtin_convertvector(whole_bytes(codes), Vec); }

// `Tight` is for a tile that has no register to spare.
template <class T = float, bool Tight = false>
INLINE Vec load(const void* address) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // A broadcast is part of the load, so this is one operation where extending and shifting are two.
  if constexpr (std::is_same_v<T, BF16>) {
    static constexpr Bits kPattern = Bits{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    __m256i x = _mm256_broadcastsi128_si256(read<__m128i>(address));
    if constexpr (!Tight) return (Vec)_mm256_shuffle_epi8(x, (__m256i)kPattern);
    asm("vpshufb %1, %0, %0" : "+x"(x) : "m"(kPattern));
    return (Vec)x;
  }
#endif
  if constexpr (std::is_same_v<T, float>) return read<Vec>(address);
  else if constexpr (std::is_same_v<T, int8_t>) return widen(read<Bytes>(address));
  else return widen(read<Halves>(address), T{});
}

// As `load`, but the elements may come in another order, which is always the same for one type.
template <class T, bool Tight = false>
INLINE Vec load_unordered(const void* address) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, BF16>) {  // one operation, as for AVX2; the middle quarters change places
    constexpr Bits kPattern = Bits{0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return (Vec)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i64x4(0xff, read<__m256i>(address)), (__m512i)kPattern);
  }
#endif
  return load<T, Tight>(address);
}

template <class T = float>
INLINE void store(void* address, Vec x) {
  if constexpr (std::is_same_v<T, float>) write(address, x);
  else write(address, narrow(x, T{}));
}

template <class T>
INLINE void store_two(char* address, Vec a, Vec b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<T, BF16>)
    return write(address, _mm256_permute4x64_epi64(
                              _mm256_packus_epi32((__m256i)nearest_bf16(a), (__m256i)nearest_bf16(b)), 0b11011000));
#elif defined(__AVX512F__)
  if constexpr (std::is_same_v<T, BF16>) {
#if defined(__AVX512BF16__)
    constexpr int kUnusual = 0xa1;  // NaN and subnormals, which the instruction rounds in its own way
    if (_kortestz_mask16_u8(_mm512_fpclass_ps_mask(a, kUnusual), _mm512_fpclass_ps_mask(b, kUnusual))) [[likely]]
      return write(address, _mm512_cvtne2ps_pbh(b, a));
#endif
    __m512i mixed = _mm512_packus_epi32((__m512i)nearest_bf16(a), (__m512i)nearest_bf16(b));
    return write(address, __builtin_shufflevector(mixed, mixed, 0, 2, 4, 6, 1, 3, 5, 7));
  }
#endif
  store<T>(address, a), store<T>(address + kLanes * sizeof(T), b);
}

// Reads only `count` elements, at most one vector of them; the other lanes are zero.
template <class T = float>
INLINE Vec load(const void* address, int64_t count) {
#if defined(__AVX512F__)
  __mmask16 mask = (1u << count) - 1;
  if constexpr (std::is_same_v<T, float>) return _mm512_maskz_loadu_ps(mask, address);
  else if constexpr (std::is_same_v<T, int8_t>) return widen((Bytes)_mm_maskz_loadu_epi8(mask, address));
  else return widen((Halves)_mm256_maskz_loadu_epi16(mask, address), T{});
#else
  T padded[kLanes] = {};
  std::memcpy(padded, address, count * sizeof(T));
  return load<T>(padded);
#endif
}

constexpr auto add = [](auto a, auto b) { return a + b; };
constexpr auto larger = []<class V>(V a, V b) {  // b if either is NaN
#if defined(__AVX512F__)                         // against a constant, the compiler would compare and blend
  if constexpr (std::is_same_v<V, Vec>) return (V)_mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec>) return (V)_mm256_max_ps(a, b);
#endif
  return a > b ? a : b;
};

}  // namespace gs
