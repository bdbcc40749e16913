// How many threads to use on a machine that others use too. Launches last microseconds, and one thread that the system
// has set aside holds up all the rest for milliseconds. So a team that loses its time to such stalls shrinks, and now
// and then tries to grow again. No result depends on the count.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

namespace gs {

inline int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Each calling thread has its own.
class TeamSize {
 public:
  static constexpr int64_t kMillisecond = 1000000;
  static constexpr int64_t kStall = kMillisecond / 2;  // a shorter wait comes from uneven shares

  int allowed(int wanted, int64_t now) {
    if (limit_ < wanted && now >= next_try_) {
      limit_ += std::max(1, limit_ / 4);
      tried_at_ = now;
      next_try_ = now + kMinPause;
    }
    return std::min(limit_, wanted);
  }

  // A team of `threads` has lost that much of the time up to `now`.
  void stalled(int threads, int64_t lost, int64_t now) {
    int64_t counted = std::min(lost, kMaxStall), worked = std::max<int64_t>(0, now - lost - noted_at_);
    debt_ = std::max<int64_t>(0, debt_ - worked / kWorkForEachStall) + counted;
    noted_at_ = now;
    if (debt_ < kMaxDebt) return;
    bool has_just_grown = now - tried_at_ < 4 * kMinPause;
    pause_ = has_just_grown ? std::min(2 * pause_, kMaxPause) : kMinPause;
    limit_ = std::max(1, threads - std::max(1, threads / 4));
    debt_ = 0;
    next_try_ = now + pause_;
  }

 private:
  static constexpr int64_t kWorkForEachStall = 2;  // so a third of the time may be lost
  static constexpr int64_t kMaxDebt = 25 * kMillisecond;
  static constexpr int64_t kMaxStall = 10 * kMillisecond;  // so that one hiccup of a virtual machine is not enough
  static constexpr int64_t kMinPause = 50 * kMillisecond, kMaxPause = 1600 * kMillisecond;

  int limit_ = INT32_MAX;
  int64_t debt_ = 0, noted_at_ = 0, tried_at_ = 0, next_try_ = 0, pause_ = kMinPause;
};

}  // namespace gs
