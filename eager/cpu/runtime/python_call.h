// An op call whose arguments and results are Python objects.
#pragma once

#include <array>

#include "dlpack.h"
#include "team.h"

namespace gs {

constexpr int64_t kGrain = 16384;
inline int forced_threads = 0;

inline PyObject* type_named(const char* name) { return PyDict_GetItemString(host.ops.ptr(), name); }

class PythonCall final : public Call {
 public:
  PythonCall(const char* op, const nb::tuple& args, LaunchList& list, const Source& source)
      : Call(op, list, forced_threads ? 0 : kGrain), args_(args), source_(source) {}

  Tensor input(std::optional<Dtype> dtype, Shape shape) override { return view_of(next(), dtype, shape); }
  double number() override { return scalar<double>(); }
  int64_t integer() override { return scalar<int64_t>(); }
  bool flag() override { return nb::bool_(next()).is(Py_True); }
  std::string_view text() override { return scalar<const char*>(); }

  bool skip_none() override {
    if (next().is_none()) return true;
    --position_;
    return false;
  }

  void each(const char* kind, const std::function<void()>& read) override {
    nb::handle items = next(), outer = args_, type = kind ? type_named(kind) : nullptr;
    accept(nb::isinstance<nb::tuple>(items) || nb::isinstance<nb::list>(items));
    size_t position = position_;
    for (nb::handle item : items) {
      accept(!type.is_valid() || item.type().is(type));
      args_ = item;
      position_ = 0;
      read();
    }
    args_ = outer;
    position_ = position;
  }

  bool is_reading(const char* kind) override { return args_.type().is(nb::handle(type_named(kind))); }

  Tensor output(Dtype dtype, Shape shape) override {
    OwnedTensor* owned = Output::make(source_, dtype, shape);
    Tensor t = tensor_of(owned->view, dtype);
    void* object;
    if (host.table->wrap(owned, &object) != 0) throw nb::python_error();
    outputs_.at(made_++) = nb::steal(static_cast<PyObject*>(object));
    return t;
  }

  nb::object result() const {
    if (made_ < 2) return made_ ? outputs_[0] : nb::none();
    nb::list all;
    for (size_t i = 0; i < made_; ++i) all.append(outputs_[i]);
    return nb::tuple(all);
  }

 private:
  nb::handle next() {
    accept(position_ < size_t(PyTuple_GET_SIZE(args_.ptr())));
    return PyTuple_GET_ITEM(args_.ptr(), position_++);
  }

  template <class T>
  T scalar() {
    nb::handle object = next();
    T value{};
    accept(!object.is_none() && nb::try_cast(object, value));
    return value;
  }

  nb::handle args_;  // a tuple
  const Source& source_;
  size_t position_ = 0, made_ = 0;
  std::array<nb::object, 5> outputs_;
};

// A call on a GPU passes every instruction set's kernel on its way, and an exception would take microseconds.
inline bool is_elsewhere(const nb::tuple& args) {
  if (args.size() == 0 || !args[0].type().is(host.tensor)) return false;
  dltensor view;
  return !view_tensor(args[0], view) || view.device.device_type != kCpu;
}

inline nb::object call_kernel(const Kernel& kernel, const nb::tuple& args, LaunchList& list, const Source& source) {
  if (is_elsewhere(args)) return nb::borrow(Py_NotImplemented);
  PythonCall call(kernel.op, args, list, source);
  try {
    kernel.plan(call);
  } catch (Declined) {
    return nb::borrow(Py_NotImplemented);
  }
  run(list);
  return call.result();
}

// Asked of torch on each launch, since a new Python thread does not inherit OpenMP's count.
inline int thread_count() {
  if (forced_threads) return forced_threads;
  return std::max(1, std::min({nb::cast<int>(host.thread_count()), usable_cpus(), host.cpu_quota}));
}

inline int team_size() { return forced_threads ? forced_threads : threads_that_pay(thread_count()); }

}  // namespace gs
