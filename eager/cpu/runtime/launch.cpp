#include "launch.h"

#include <sys/mman.h>

namespace gs {

Memory allocate(int64_t bytes) {
  Memory memory(static_cast<char*>(std::aligned_alloc(kCacheLine, round_up(bytes + 1, kCacheLine))));
  if (!memory) throw std::bad_alloc();
  return memory;
}

void ask_for_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20, kMinMapped = 32 << 20;
  const int64_t skipped = -uintptr_t(data) % kHugePage;
  if (bytes >= kMinMapped) madvise(data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

Range Worker::claim(int64_t items, int64_t min_items, int64_t max_items) const {
  for (int offset = 0; offset < threads; ++offset) {
    int owner = (thread + offset) % threads;
    Range whole = share(items, owner);
    uint64_t counts = taken[owner].counts.load(std::memory_order_relaxed);
    while (true) {
      int64_t begin = whole.begin + uint32_t(counts), end = whole.end - (counts >> 32), left = end - begin;
      if (left == 0) break;
      // Each run starts its streams of memory cold, so runs are long. A helper takes only half of what is left.
      int64_t wanted = round_up(offset || is_behind ? ceil_div(left, 2) : ceil_div(3 * left, 4), min_items);
      int64_t count = threads == 1 ? left : std::min({left, wanted, max_items});
      if (taken[owner].counts.compare_exchange_weak(counts, counts + (count << (offset ? 32 : 0)),
                                                    std::memory_order_relaxed))
        return offset ? Range{end - count, end} : Range{begin, begin + count};
    }
  }
  return {0, 0};
}

void LaunchList::append(LaunchList&& more) {
  std::ranges::move(more.launches, std::back_inserter(launches));
  std::ranges::move(more.buffers, std::back_inserter(buffers));
  buffer_bytes += more.buffer_bytes;
  scratch_bytes = std::max(scratch_bytes, more.scratch_bytes);
}

bool LaunchList::is_parallel() const {
  return std::any_of(launches.begin(), launches.end(), [](const Launch& launch) { return launch.parallel; });
}

}  // namespace gs
