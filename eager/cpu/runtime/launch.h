// Launches, and each thread's part in one. An op call is a short list of launches, and a replay is a long one.
#pragma once

#include <atomic>
#include <cstdlib>
#include <functional>
#include <memory>
#include <vector>

#include "read_ahead.h"
#include "tensor.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace gs {

constexpr int64_t kCacheLine = 64;

// AddressSanitizer sees working memory as one allocation. So a launch starts with all of it fenced off, and
// opens only the places that it asks for, which have gaps between them.
#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kScratchGap = 256;
inline void fence(char* memory, int64_t bytes) { __asan_poison_memory_region(memory, bytes); }
inline void unfence(char* memory, int64_t bytes) { __asan_unpoison_memory_region(memory, bytes); }
#else
constexpr int64_t kScratchGap = 0;
inline void fence(char*, int64_t) {}
inline void unfence(char*, int64_t) {}
#endif

// A place in each thread's working memory.
template <class T>
struct Scratch {
  int64_t offset, bytes;
};

struct Range {
  int64_t begin, end;
};

// How many items have been taken from the front (low half) and from the back of one thread's share.
struct alignas(kCacheLine) Taken {
  std::atomic<uint64_t> counts{0};
};

// One thread's part in a launch. Threads share out outputs, never the terms of a sum.
struct Worker {
  int thread, threads;
  char* memory;
  Taken* taken;            // one for each thread
  bool is_behind = false;  // the other threads have had time to prefetch their shares, so they will soon come to help

  Range share(int64_t items) const { return share(items, thread); }
  Range share(int64_t items, int owner) const { return {items * owner / threads, items * (owner + 1) / threads}; }
  // The next run of `min_items` to `max_items` items: from the front of this thread's share, and then from the back of
  // a slower thread's. Empty when all are taken. A launch may hand out only one set of items this way.
  Range claim(int64_t items, int64_t min_items, int64_t max_items = INT32_MAX) const;

  template <class T>
  T* operator[](Scratch<T> scratch) const {
    unfence(memory + scratch.offset, scratch.bytes);
    return reinterpret_cast<T*>(memory + scratch.offset);
  }
};

struct Launch {
  const char* op;
  std::function<void(const Worker&)> body;
  bool parallel;
  Reads reads = {};
};

struct FreeMemory {
  void operator()(char* memory) const { std::free(memory); }
};
using Memory = std::unique_ptr<char, FreeMemory>;
Memory allocate(int64_t bytes);
// For a large result, which malloc gives new pages. Small ones would take longer to fault in than to fill.
void ask_for_huge_pages(char* data, int64_t bytes);

struct LaunchList {
  std::vector<Launch> launches;
  std::vector<Memory> buffers;  // written by one launch for the next
  int64_t buffer_bytes = 0, scratch_bytes = 0;

  void append(LaunchList&& more);
  bool is_parallel() const;
};

}  // namespace gs
