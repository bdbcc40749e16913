// A captured step: the launches of its op calls, and the memory of their outputs.
#pragma once

#include "python_call.h"

namespace gs {

constexpr size_t kMaxWords = 24;

template <size_t Count>
void call_with_words(uintptr_t function, const std::vector<int64_t>& words) {
  if constexpr (Count > 0)
    if (words.size() < Count) return call_with_words<Count - 1>(function, words);
  [&]<size_t... I>(std::index_sequence<I...>) {
    reinterpret_cast<void (*)(decltype(int64_t(I))...)>(function)(words[I]...);
  }(std::make_index_sequence<Count>{});
}

// nanobind knows a class by its name, so each instruction set's needs a namespace of its own.
inline namespace MODULE_NAME {

// Op calls that run as they are added, and again as one launch list. The caller keeps their inputs in place.
class Program {
 public:
  Program() = default;
  Program(const Program&) = delete;

  // `lend` gives the address of so many bytes for an output, or 0 to have the program find its own.
  nb::object add(const char* op, const nb::tuple& args, nb::handle lend) {
    auto kernel = std::ranges::find(kernels(), std::string_view(op), &Kernel::op);
    if (kernel == kernels().end()) return nb::borrow(Py_NotImplemented);
    LaunchList added;
    nb::object result = call_kernel(*kernel, args, added, {pool_, lend});
    if (!result.is(Py_NotImplemented)) list_.append(std::move(added));
    return result;
  }

  // An uninitialised tensor of bytes, from the same memory as the outputs.
  nb::object empty(int64_t bytes, nb::handle lend) {
    LaunchList none;
    Source source{pool_, lend};
    PythonCall call("empty", nb::tuple(), none, source);
    call.output(Dtype::u8, {bytes});
    return call.result();
  }

  // A C function whose arguments are all addresses and 64-bit integers, such as Inductor generates.
  bool add_function(uintptr_t function, const std::vector<int64_t>& words) {
    if (words.size() > kMaxWords) return false;
    auto call = [=](const Worker&) { call_with_words<kMaxWords>(function, words); };
    list_.launches.push_back({"generated code", call, false});
    return true;
  }

  void replay() const {
    int threads = list_.is_parallel() ? team_size() : 1;
    nb::gil_scoped_release unlocked;
    run_launches(list_, threads);
  }

  // For a profile, which names and times each launch.
  nb::list launch_ops() const {
    nb::list ops;
    for (const Launch& launch : list_.launches) ops.append(launch.op);
    return ops;
  }

  void replay_launch(size_t index) const {
    const Launch& launch = list_.launches.at(index);
    int threads = launch.parallel && !has_team() ? team_size() : 1;
    nb::gil_scoped_release unlocked;
    run_launches({&launch, 1}, list_.scratch_bytes, threads);
  }

  int64_t nbytes() const { return pool_->nbytes() + list_.buffer_bytes + kLaunchBytes * list_.launches.size(); }

 private:
  static constexpr int64_t kLaunchBytes = 1024;  // about what a launch's copies of its arguments take

  LaunchList list_;
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>();
};

}  // namespace MODULE_NAME

}  // namespace gs
