// Between two ops the leader runs Python, and memory would be idle. So the other threads prefetch their shares of the
// weights that came next the last time. That is only a guess, and a prefetch cannot fault, so it may be stale or wrong.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace gs {

// Matrices that a launch's threads share out in order, as if they lay end to end.
struct Reads {
  struct Run {
    const char* data;
    int64_t bytes;
  };
  std::array<Run, 3> runs = {};

  explicit operator bool() const { return runs[0].bytes; }
};

class Successors {
 public:
  // The reads that followed `now` the last time.
  Reads after(const Reads& now) {
    table_[last_] = now;
    last_ = uintptr_t(now.runs[0].data) * 0x9e3779b97f4a7c15 >> (64 - kBits);
    return table_[last_];
  }

 private:
  static constexpr int kBits = 12;

  std::vector<Reads> table_ = std::vector<Reads>(1 << kBits);
  uint64_t last_ = 0;
};

class ReadAhead {
 public:
  ReadAhead() = default;
  ReadAhead(const Reads& reads, int thread, int threads) : reads_(reads) {
    int64_t total = 0;
    for (const Reads::Run& run : reads.runs) total += run.bytes;
    int64_t begin = total * thread / threads, share = std::min(total / threads, kMaxBytes);
    at_ = begin;
    apart_ = share / kStreams;
    end_ = begin + apart_;
  }

  // False once there is no more.
  bool advance() {
    if (at_ >= end_) return false;
    for (int stream = 0; stream < kStreams; ++stream) {
      int64_t offset = at_ + stream * apart_;
      const Reads::Run* run = reads_.runs.data();
      for (; offset >= run->bytes; ++run) offset -= run->bytes;
      __builtin_prefetch(run->data + offset, 0, 2);
    }
    at_ += 64;
    return true;
  }

 private:
  static constexpr int64_t kStreams = 4, kMaxBytes = 1 << 21;

  Reads reads_;
  int64_t at_ = 0, end_ = 0, apart_ = 0;
};

}  // namespace gs
