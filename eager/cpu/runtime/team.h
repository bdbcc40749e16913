// The one owner of threads and working memory. The threads are those of torch's OpenMP pool.
#pragma once

#include <span>

#include "launch.h"

namespace gs {

// Runs the launches in order, and rethrows the first error. Inside `with_team`, `threads` is not used.
void run_launches(std::span<const Launch> launches, int64_t scratch_bytes, int threads);
inline void run_launches(const LaunchList& list, int threads) {
  run_launches(list.launches, list.scratch_bytes, threads);
}

// Runs `body` on this thread while the others stand by, so that its launches need no parallel region each.
void with_team(int threads, const std::function<void()>& body);
bool has_team();

// As many of `wanted` threads as have lately been worth having, which on a busy machine is fewer.
int threads_that_pay(int wanted);
// How many threads can really run at once, given the CPUs that this process may use.
int usable_cpus();
// Sets how many threads the calling thread's parallel regions get when they name no number, as Inductor's do.
void set_pool_size(int threads);
// Ends the calling thread's pool. The child of a fork would otherwise wait for threads that it lacks.
void release_threads();

}  // namespace gs
