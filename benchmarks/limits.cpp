// The two limits of this machine. Each function does a fixed amount of work on every thread, and is timed from outside.
#include <omp.h>

#include <cstdint>

#if defined(__AVX512BF16__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Vec = float __attribute__((vector_size(kBytes)));
using Ints = int64_t __attribute__((vector_size(kBytes)));

namespace {

volatile float sink;

// Each thread reads its share as so many streams side by side, fetching `lead` bytes ahead.
template <int Streams, int Locality>
void read_share(const char* memory, int64_t bytes, int64_t lead) {
  int64_t each = bytes / omp_get_num_threads() / Streams / 4096 * 4096 - 4096 / Streams;  // apart in the caches' sets
  const char* mine = memory + each * Streams * omp_get_thread_num();
  Ints sum{};
  for (int64_t at = 0; at < each; at += 64)
    for (int stream = 0; stream < Streams; ++stream) {
      const char* line = mine + stream * each + at;
      if (lead) __builtin_prefetch(line + lead, 0, Locality);
      for (int i = 0; i < 64; i += kBytes) sum ^= *reinterpret_cast<const Ints*>(line + i);
    }
  for (int i = 0; i < kBytes / 8; ++i) sink = sum[i];
}

}  // namespace

extern "C" void read_memory(const char* memory, int64_t bytes, int threads, int streams, int64_t lead, bool once) {
#pragma omp parallel num_threads(threads)
  if (streams == 1) (once ? read_share<1, 0> : read_share<1, 3>)(memory, bytes, lead);
  else if (streams == 4) (once ? read_share<4, 0> : read_share<4, 3>)(memory, bytes, lead);
  else (once ? read_share<8, 0> : read_share<8, 3>)(memory, bytes, lead);
}

// Returns how many multiply-adds it has done: on pairs of bf16 where the CPU has those, else on float32.
extern "C" double multiply_add(int64_t steps, int threads) {
  constexpr int kChains = kBytes == 32 ? 12 : 24;
#pragma omp parallel num_threads(threads)
  {
    Vec sums[kChains], a = Vec{} + sink * 0, b = a + 1;
    for (int i = 0; i < kChains; ++i) sums[i] = b * float(i);
    for (int64_t step = 0; step < steps; ++step)
#pragma GCC unroll 24
      for (Vec& sum : sums)
#if defined(__AVX512BF16__)
        sum = _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
        sum = sum * a + b;
#endif
    for (Vec& sum : sums)
      for (int i = 0; i < kBytes / 4; ++i) sink = sum[i];
  }
#if defined(__AVX512BF16__)
  steps *= 2;
#endif
  return double(steps) * threads * kChains * (kBytes / 4);
}
