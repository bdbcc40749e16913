#include "launch.h"

#include <exception>
#include <thread>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace gs {
namespace {

constexpr int64_t kCacheLine = 64, kPage = 4096;

// Working memory belongs to the calling thread, and is kept between calls.
char* arena(int64_t bytes) {
  thread_local Memory memory;
  thread_local int64_t capacity = 0;
  if (bytes > capacity) {
    memory = allocate(bytes);
    capacity = bytes;
  }
  return memory.get();
}

void run_named(const Launch& launch, const Worker& worker, int64_t scratch_bytes) {
  fence(worker.memory, scratch_bytes);
  try {
    launch.body(worker);
  } catch (const std::out_of_range& error) {
    throw std::out_of_range(std::string(launch.op) + ": " + error.what());
  }
}

void run_alone(const Launch& launch, char* memory, int64_t scratch_bytes) {
  Taken taken;
  run_named(launch, {0, 1, memory, &taken}, scratch_bytes);
}

// Launches last microseconds, so waiting threads spin; they yield soon in case a teammate needs their core.
class Barrier {
 public:
  void wait(int threads) {
    int round = round_.load(std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) == threads - 1) {
      arrived_.store(0, std::memory_order_relaxed);
      round_.store(round + 1, std::memory_order_release);
    }
    for (int64_t spins = 0; round_.load(std::memory_order_acquire) == round; ++spins)
      if (spins > 20000) std::this_thread::yield();
  }

 private:
  alignas(kCacheLine) std::atomic<int> arrived_{0};
  alignas(kCacheLine) std::atomic<int> round_{0};
};

}  // namespace

Memory allocate(int64_t bytes) {
  Memory memory(static_cast<char*>(std::aligned_alloc(kCacheLine, round_up(bytes + 1, kCacheLine))));
  if (!memory) throw std::bad_alloc();
  return memory;
}

Range Worker::claim(int64_t items, int64_t least, int64_t most) const {
  for (int turn = 0; turn < threads; ++turn) {
    int owner = (thread + turn) % threads;
    Range whole = share(items, owner);
    uint64_t counts = taken[owner].counts.load(std::memory_order_relaxed);
    while (true) {
      int64_t begin = whole.begin + uint32_t(counts), end = whole.end - (counts >> 32), left = end - begin;
      if (left == 0) break;
      // Each run starts its streams of memory cold, so runs are long. A helper takes only half of what is left.
      int64_t wanted = round_up(turn ? ceil_div(left, 2) : ceil_div(3 * left, 4), least);
      int64_t count = threads == 1 ? left : std::min({left, wanted, most});
      if (taken[owner].counts.compare_exchange_weak(counts, counts + (count << (turn ? 32 : 0)),
                                                    std::memory_order_relaxed))
        return turn ? Range{end - count, end} : Range{begin, begin + count};
    }
  }
  return {0, 0};
}

void LaunchList::append(LaunchList&& more) {
  std::ranges::move(more.launches, std::back_inserter(launches));
  std::ranges::move(more.buffers, std::back_inserter(buffers));
  scratch_bytes = std::max(scratch_bytes, more.scratch_bytes);
}

bool LaunchList::is_parallel() const {
  return std::any_of(launches.begin(), launches.end(), [](const Launch& launch) { return launch.parallel; });
}

void LaunchList::run(int threads) const {
  int64_t each = round_up(scratch_bytes, kPage);
  char* memory = arena(each * threads);
#ifdef _OPENMP
  if (threads > 1) {
    Barrier barrier;
    std::atomic<bool> failed{false};
    std::exception_ptr error;
    std::vector<Taken> taken(2 * threads);  // parallel launches use the halves in turn, and clear the idle one
#pragma omp parallel num_threads(threads)
    {
      int thread = omp_get_thread_num(), team = omp_get_num_threads(), half = 0;
      for (size_t i = 0; i < launches.size(); ++i) {
        const Launch& launch = launches[i];
        if (i > 0 && (launch.parallel || launches[i - 1].parallel)) barrier.wait(team);
        if (failed.load(std::memory_order_relaxed) || (thread > 0 && !launch.parallel)) continue;
        try {
          if (launch.parallel) {
            taken[half * threads + thread].counts.store(0, std::memory_order_relaxed);
            half ^= 1;
            run_named(launch, {thread, team, memory + thread * each, &taken[half * threads]}, each);
          } else {
            run_alone(launch, memory, each);
          }
        } catch (...) {
          if (!failed.exchange(true)) error = std::current_exception();
        }
      }
    }
    if (error) std::rethrow_exception(error);
    return;
  }
#endif
  for (const Launch& launch : launches) run_alone(launch, memory, each);
}

int usable_cpus() {
#ifdef _OPENMP
  return omp_get_num_procs();
#else
  return 1;
#endif
}

void set_pool_size([[maybe_unused]] int threads) {
#ifdef _OPENMP
  omp_set_num_threads(threads);
#endif
}

void release_threads() {
#ifdef _OPENMP
  omp_pause_resource_all(omp_pause_soft);
#endif
}

}  // namespace gs
