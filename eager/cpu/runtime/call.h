// What a kernel sees of one op call. It reads the op's arguments in order, makes its outputs and adds launches.
// Nothing is computed until the launcher runs them, and launches allocate nothing.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "launch.h"

namespace gs {

// Thrown for arguments that a kernel does not take. The registry then explains them, or runs the definition.
struct Declined {};

inline void accept(bool condition) {
  if (!condition) throw Declined{};
}

using Shape = std::initializer_list<int64_t>;
constexpr int64_t any = -1;
constexpr Shape any_rank = {};
constexpr std::optional<Dtype> floating;

class Call {
 public:
  virtual Tensor input(std::optional<Dtype> dtype, Shape shape) = 0;
  virtual bool skip_none() = 0;
  // For a list of named tuples: runs `read` on each, whose fields are then the arguments. With no kind, `read`
  // must ask `is_reading` what each one is.
  virtual void each(const char* kind, const std::function<void()>& read) = 0;
  virtual bool is_reading(const char* kind) = 0;
  virtual double number() = 0;
  virtual int64_t integer() = 0;
  virtual bool flag() = 0;
  virtual std::string_view text() = 0;
  virtual Tensor output(Dtype dtype, Shape shape) = 0;

  Tensor optional(std::optional<Dtype> dtype, Shape shape) { return skip_none() ? Tensor{} : input(dtype, shape); }

  // An input that the kernel also writes, which rules out a broadcast one.
  Tensor updated(std::optional<Dtype> dtype, Shape shape) {
    Tensor t = input(dtype, shape);
    for (int dim = 0; dim < t.rank; ++dim) accept(t.stride[dim] != 0 || t.shape[dim] <= 1 || !t.data);
    return t;
  }

  // Memory for each thread, aligned and with room to finish the last vector.
  template <class T = float>
  Scratch<T> scratch(int64_t count) {
    Scratch<T> place{scratch_bytes_, (count + kLanes) * int64_t(sizeof(T))};
    scratch_bytes_ += round_up(place.bytes, 64) + kScratchGap;
    list_.scratch_bytes = std::max(list_.scratch_bytes, scratch_bytes_);
    return place;
  }

  // Memory that all threads share, to carry results from one launch to the next.
  float* buffer(int64_t count) {
    list_.buffer_bytes += count * sizeof(float);
    return reinterpret_cast<float*>(list_.buffers.emplace_back(allocate(count * sizeof(float))).get());
  }

  // `work` is roughly the number of elements touched. Too little is not worth waking other threads for.
  void launch(int64_t work, std::function<void(const Worker&)> body, const Reads& reads = {}) {
    list_.launches.push_back({op_, std::move(body), work >= grain_, reads});
  }

 protected:
  Call(const char* op, LaunchList& list, int64_t grain) : op_(op), list_(list), grain_(grain) {}
  ~Call() = default;

 private:
  const char* op_;
  LaunchList& list_;
  int64_t grain_, scratch_bytes_ = 0;
};

struct Kernel {
  const char* op;
  void (*plan)(Call&);
};

inline std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

// Defines the kernel of the op with this name. It is registered, and tested, with no further step.
#define KERNEL(op)                                                                      \
  void plan_##op(Call& call);                                                           \
  [[maybe_unused]] const bool has_##op = (kernels().push_back({#op, plan_##op}), true); \
  void plan_##op(Call& call)

}  // namespace gs
