// The Python module: the only C++ that knows about Python. Tensors cross by DLPack's C exchange table, so the
// build needs no torch and a crossing costs tens of nanoseconds.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#if defined(__linux__)
#include <sys/auxv.h>
#endif

#include "call.h"
#include "pool.h"

namespace nb = nanobind;
using nb::dlpack::dltensor;

namespace gs {
namespace {

// Two structures of the DLPack 1.3 ABI that nanobind does not declare.
struct OwnedTensor {
  uint32_t version[2];
  void* context;
  void (*release)(OwnedTensor*);
  uint64_t flags;
  dltensor view;
};

struct ExchangeTable {
  uint32_t version[2];
  void* older;
  int (*allocate)(dltensor* like, OwnedTensor** out, void* context, void (*fail)(void*, const char*, const char*));
  void* own;
  int (*wrap)(OwnedTensor* tensor, void** object);
  int (*view)(void* object, dltensor* out);
};

constexpr int32_t kCpu = 1;
// In Dtype's order.
constexpr nb::dlpack::dtype kCodes[] = {{2, 32, 1}, {4, 16, 1}, {2, 16, 1}, {0, 64, 1}, {1, 8, 1}, {0, 8, 1}};
constexpr int64_t kGrain = 16384;

// Set once by `connect`. The objects live as long as torch does.
struct {
  const ExchangeTable* table;
  nb::handle tensor, parameter, ops, is_neg, thread_count;
  int cpu_quota;
} host;
int forced_threads = 0;

Tensor tensor_of(const dltensor& view, Dtype dtype) {
  Tensor t{static_cast<char*>(view.data) + view.byte_offset, dtype, view.ndim};
  for (int dim = 0; dim < t.rank; ++dim) {
    t.shape[dim] = view.shape[dim];
    t.stride[dim] = view.strides[dim] * size_of(dtype);
  }
  return t;
}

// Subclasses and lazily negated views are declined: their memory does not hold their values.
Tensor view_of(nb::handle object, std::optional<Dtype> dtype, Shape shape) {
  accept(object.type().is(host.tensor) || object.type().is(host.parameter));
  dltensor view;
  if (host.table->view(object.ptr(), &view) != 0) {
    PyErr_Clear();
    throw Declined{};
  }
  auto found = Dtype(std::find(std::begin(kCodes), std::end(kCodes), view.dtype) - kCodes);
  accept(dtype ? found == *dtype : found < Dtype::i64);
  accept(view.device.device_type == kCpu && view.ndim == int(shape.size()));
  accept(view.data || std::find(view.shape, view.shape + view.ndim, 0) != view.shape + view.ndim);
  for (int dim = 0; int64_t size : shape) accept(view.shape[dim++] == size || size == any);
  // Real negated views are the imaginary parts of conjugates, so their elements are never adjacent.
  if (view.strides[view.ndim - 1] != 1) accept(host.is_neg(object).is(Py_False));
  return tensor_of(view, found);
}

OwnedTensor* allocate_in_torch(dltensor like) {
  OwnedTensor* owned;
  auto fail = [](void*, const char*, const char* message) { PyErr_SetString(PyExc_MemoryError, message); };
  if (host.table->allocate(&like, &owned, nullptr, fail) != 0) throw nb::python_error();
  return owned;
}

OwnedTensor* allocate_in(std::shared_ptr<Pool> pool, dltensor like) {
  struct Pooled : OwnedTensor {
    std::shared_ptr<Pool> pool;
    int64_t bytes, shape[Tensor::kMaxRank], strides[Tensor::kMaxRank];
  };
  auto made = std::make_unique<Pooled>();
  int64_t elements = 1;
  for (int dim = like.ndim - 1; dim >= 0; --dim) {
    made->shape[dim] = like.shape[dim], made->strides[dim] = elements;
    elements *= std::max<int64_t>(like.shape[dim], 1);
  }
  made->bytes = elements * like.dtype.bits / 8;
  made->view = {pool->take(made->bytes), like.device, like.ndim, like.dtype, made->shape, made->strides};
  made->version[0] = 1;
  made->pool = std::move(pool);
  made->release = [](OwnedTensor* owned) {
    std::unique_ptr<Pooled> dead(static_cast<Pooled*>(owned));
    dead->pool->give_back(static_cast<char*>(dead->view.data), dead->bytes);
  };
  return made.release();
}

class PythonCall final : public Call {
 public:
  PythonCall(const char* op, const nb::tuple& args, LaunchList& list, std::shared_ptr<Pool> pool)
      : Call(op, list, forced_threads ? 0 : kGrain), args_(args), pool_(std::move(pool)) {}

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
    nb::handle items = next(), outer = args_, type = PyDict_GetItemString(host.ops.ptr(), kind);
    accept(nb::isinstance<nb::tuple>(items) || nb::isinstance<nb::list>(items));
    size_t position = position_;
    for (nb::handle item : items) {
      accept(item.type().is(type));
      args_ = item, position_ = 0;
      read();
    }
    args_ = outer, position_ = position;
  }

  Tensor output(Dtype dtype, Shape shape) override {
    dltensor like{nullptr, {kCpu, 0}, int32_t(shape.size()), kCodes[int(dtype)], const_cast<int64_t*>(shape.begin())};
    OwnedTensor* owned = pool_ ? allocate_in(pool_, like) : allocate_in_torch(like);
    Tensor t = tensor_of(owned->view, dtype);
    void* object;
    if (host.table->wrap(owned, &object) != 0) throw nb::python_error();
    outputs_.append(nb::steal(static_cast<PyObject*>(object)));
    return t;
  }

  nb::object result() const {
    if (outputs_.size() == 0) return nb::none();
    return outputs_.size() == 1 ? nb::object(outputs_[0]) : nb::tuple(outputs_);
  }

 private:
  nb::handle next() {
    accept(position_ < size_t(PyTuple_GET_SIZE(args_.ptr())));
    return PyTuple_GET_ITEM(args_.ptr(), position_++);
  }

  template <class T>
  T scalar() {
    nb::handle object = next();
    T value;
    accept(!object.is_none() && nb::try_cast(object, value));
    return value;
  }

  nb::handle args_;  // a tuple
  std::shared_ptr<Pool> pool_;
  size_t position_ = 0;
  nb::list outputs_;
};

// Asked of torch on each launch, since a new Python thread does not inherit OpenMP's count.
int thread_count() {
  if (forced_threads) return forced_threads;
  return std::max(1, std::min({nb::cast<int>(host.thread_count()), usable_cpus(), host.cpu_quota}));
}

void run(const LaunchList& list) {
  if (!list.is_parallel()) return list.run(1);
  int threads = thread_count();
  nb::gil_scoped_release unlocked;
  list.run(threads);
}

// A call on a GPU passes every instruction set's kernel on its way, and an exception would take microseconds.
bool is_elsewhere(const nb::tuple& args) {
  if (args.size() == 0 || !args[0].type().is(host.tensor)) return false;
  dltensor view;
  if (host.table->view(args[0].ptr(), &view) == 0) return view.device.device_type != kCpu;
  PyErr_Clear();
  return true;
}

nb::object call_kernel(const Kernel& kernel, const nb::tuple& args, LaunchList& list, std::shared_ptr<Pool> pool) {
  if (is_elsewhere(args)) return nb::borrow(Py_NotImplemented);
  PythonCall call(kernel.op, args, list, std::move(pool));
  try {
    kernel.plan(call);
  } catch (Declined) {
    return nb::borrow(Py_NotImplemented);
  }
  run(list);
  return call.result();
}

void connect(nb::handle torch, nb::dict ops, int cpu_quota) {
  auto keep = [](nb::object object) { return object.release(); };
  nb::handle tensor = keep(torch.attr("Tensor"));
  nb::handle capsule = keep(tensor.attr("__dlpack_c_exchange_api__"));
  auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!table) throw nb::python_error();
  if (table->version[0] != 1 || !table->view) throw nb::import_error("graphswitch needs a torch that speaks DLPack 1");
  host = {table,
          tensor,
          keep(torch.attr("nn").attr("Parameter")),
          ops.inc_ref(),
          keep(tensor.attr("is_neg")),
          keep(torch.attr("get_num_threads")),
          cpu_quota};
}

nb::list instruction_sets() {
  nb::list names;
#if defined(__x86_64__)
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) names.append("avx512_bf16");
  if (avx512) names.append("avx512");
  if (avx2) names.append("avx2");
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) names.append("neon_dot");
#endif
  names.append("portable");
  return names;
}

}  // namespace

// nanobind knows a class by its name, so each instruction set's needs a namespace of its own.
inline namespace MODULE_NAME {

// Op calls that run as they are added, and again as one launch list. The caller keeps their inputs in place.
class Program {
 public:
  Program() = default;
  Program(const Program&) = delete;

  nb::object add(const char* op, const nb::tuple& args) {
    auto kernel = std::ranges::find(kernels(), std::string_view(op), &Kernel::op);
    if (kernel == kernels().end()) return nb::borrow(Py_NotImplemented);
    LaunchList added;
    nb::object result = call_kernel(*kernel, args, added, pool_);
    if (!result.is(Py_NotImplemented)) list_.append(std::move(added));
    return result;
  }

  void replay() const {
    int threads = list_.is_parallel() ? thread_count() : 1;
    nb::gil_scoped_release unlocked;
    list_.run(threads);
  }

 private:
  LaunchList list_;
  std::shared_ptr<Pool> pool_ = std::make_shared<Pool>();
};

}  // namespace MODULE_NAME
}  // namespace gs

#define DEFINE_MODULE(name, variable) NB_MODULE(name, variable)

DEFINE_MODULE(MODULE_NAME, module) {
  using namespace gs;
  nb::list names;
  for (const Kernel& kernel : kernels()) {
    module.def(kernel.op, [kernel](const nb::args& args) {
      LaunchList list;
      return call_kernel(kernel, args, list, nullptr);
    });
    names.append(kernel.op);
  }
  module.attr("ops") = names;
  nb::class_<Program>(module, "Program").def(nb::init<>()).def("add", &Program::add).def("replay", &Program::replay);
  module.def("connect", connect);
  module.def("instruction_sets", instruction_sets, "Those that this CPU can run, fastest first.");
  module.def("thread_count", thread_count);
  module.def("force_threads", [](int threads) { forced_threads = threads; });
  module.def("set_pool_size", set_pool_size);
  module.def("release_threads", release_threads);
}
