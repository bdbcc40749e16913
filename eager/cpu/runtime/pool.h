// The memory of a capture's outputs. A block is handed out again as soon as its tensor has died, so a replay
// keeps writing the same few cache lines. None is freed while the capture or one of its tensors lives.
#pragma once

#include <map>
#include <mutex>

#include "launch.h"

namespace gs {

class Pool {
 public:
  // Null if there is no idle block of this size.
  char* reuse(int64_t bytes) {
    std::lock_guard lock(mutex_);
    std::vector<char*>& idle = idle_[bytes];
    if (idle.empty()) return nullptr;
    char* block = idle.back();
    idle.pop_back();
    return block;
  }

  char* grow(int64_t bytes) {
    char* block = blocks_.emplace_back(allocate(bytes)).get();
    bytes_ += bytes;
    return block;
  }

  // Tensors die in any thread, with or without the GIL.
  void give_back(char* block, int64_t bytes) {
    std::lock_guard lock(mutex_);
    idle_[bytes].push_back(block);
  }

  int64_t nbytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
  std::mutex mutex_;
  std::vector<Memory> blocks_;
  std::map<int64_t, std::vector<char*>> idle_;  // by size
};

}  // namespace gs
