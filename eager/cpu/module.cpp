// The Python module: how op calls reach the kernels. Tensors cross by DLPack's C exchange table, so the
// build needs no torch and a crossing costs tens of nanoseconds.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <array>

#if defined(__linux__)
#include <sys/auxv.h>
#endif

#include "call.h"
#include "pool.h"
#include "product.h"
#include "python.h"
#include "team.h"
#include "team_size.h"
#include "tuning.h"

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
  void *allocate, *own;
  int (*wrap)(OwnedTensor* tensor, void** object);
  int (*view)(void* object, dltensor* out);
};

constexpr int32_t kCpu = 1;
// In Dtype's order.
constexpr nb::dlpack::dtype kCodes[] = {{2, 32, 1}, {4, 16, 1}, {2, 16, 1}, {0, 64, 1},
                                        {0, 32, 1}, {1, 8, 1},  {0, 8, 1},  {6, 8, 1}};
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
  accept(view_tensor(object, view));
  auto found = Dtype(std::find(std::begin(kCodes), std::end(kCodes), view.dtype) - kCodes);
  accept(!dtype ? found < Dtype::i64 : *dtype == Dtype::whichever ? found < *dtype : found == *dtype);
  accept(view.device.device_type == kCpu && view.ndim == int(shape.size()));
  accept(view.data || std::find(view.shape, view.shape + view.ndim, 0) != view.shape + view.ndim);
  for (int dim = 0; int64_t size : shape) accept(view.shape[dim++] == size || size == any);
  // Real negated views are the imaginary parts of conjugates, so their elements are never adjacent.
  if (view.strides[view.ndim - 1] != 1) accept(host.is_neg(object).is(Py_False));
  return tensor_of(view, found);
}

// Where a recording's outputs come from. It is empty for a direct call.
struct Source {
  std::shared_ptr<Pool> pool;
  nb::handle lend;
};

// A kernel's result. torch's own allocator would make each tensor twice, which takes longer than a small op does.
struct Output : OwnedTensor {
  std::shared_ptr<Pool> pool;  // without one, the elements follow this in one allocation
  int64_t bytes, shape[Tensor::kMaxRank], strides[Tensor::kMaxRank];

  static Output* make(const Source& source, Dtype dtype, Shape shape) {
    const std::shared_ptr<Pool>& pool = source.pool;
    int64_t bytes = size_of(dtype), elements = 1;
    for (int64_t size : shape)
      if (__builtin_mul_overflow(bytes, size, &bytes) || bytes > INT64_MAX / 2) throw std::bad_alloc();
    char* data = pool ? pool->reuse(bytes) : nullptr;
    if (pool && !data) data = reinterpret_cast<char*>(nb::cast<uintptr_t>(source.lend(bytes)));
    if (pool && !data) data = pool->grow(bytes);
    int64_t room = sizeof(Output) + (pool ? 0 : bytes + kCacheLine);
    char* memory = static_cast<char*>(std::malloc(room));
    if (!memory) throw std::bad_alloc();
    if (!pool) {
      data = memory + sizeof(Output) + -uintptr_t(memory + sizeof(Output)) % kCacheLine;
      fence(data + bytes, memory + room - (data + bytes));
    }
    auto* made = new (memory) Output{{{1, 0}, nullptr, destroy, 0, {}}, pool, bytes, {}, {}};
    std::ranges::copy(shape, made->shape);
    for (int dim = shape.size() - 1; dim >= 0; elements *= std::max<int64_t>(made->shape[dim--], 1))
      made->strides[dim] = elements;
    made->view = {data, {kCpu, 0}, int32_t(shape.size()), kCodes[int(dtype)], made->shape, made->strides};
    return made;
  }

  static void destroy(OwnedTensor* owned) {
    auto* dead = static_cast<Output*>(owned);
    if (dead->pool) dead->pool->give_back(static_cast<char*>(dead->view.data), dead->bytes);
    dead->~Output();
    std::free(dead);
  }
};

PyObject* type_named(const char* name) { return PyDict_GetItemString(host.ops.ptr(), name); }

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
      args_ = item, position_ = 0;
      read();
    }
    args_ = outer, position_ = position;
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
    T value;
    accept(!object.is_none() && nb::try_cast(object, value));
    return value;
  }

  nb::handle args_;  // a tuple
  const Source& source_;
  size_t position_ = 0, made_ = 0;
  std::array<nb::object, 5> outputs_;
};

// Asked of torch on each launch, since a new Python thread does not inherit OpenMP's count.
int thread_count() {
  if (forced_threads) return forced_threads;
  return std::max(1, std::min({nb::cast<int>(host.thread_count()), usable_cpus(), host.cpu_quota}));
}

int team_size() { return forced_threads ? forced_threads : threads_that_pay(thread_count()); }

nb::object call_with_team(nb::handle function) {
  nb::object result;
  with_team(team_size(), [&] { result = function(); });
  return result;
}

// A call on a GPU passes every instruction set's kernel on its way, and an exception would take microseconds.
bool is_elsewhere(const nb::tuple& args) {
  if (args.size() == 0 || !args[0].type().is(host.tensor)) return false;
  dltensor view;
  return !view_tensor(args[0], view) || view.device.device_type != kCpu;
}

nb::object call_kernel(const Kernel& kernel, const nb::tuple& args, LaunchList& list, const Source& source) {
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

constexpr size_t kMostWords = 24;

template <size_t Count>
void call_with_words(uintptr_t function, const std::vector<int64_t>& words) {
  if constexpr (Count > 0)
    if (words.size() < Count) return call_with_words<Count - 1>(function, words);
  [&]<size_t... I>(std::index_sequence<I...>) {
    reinterpret_cast<void (*)(decltype(int64_t(I))...)>(function)(words[I]...);
  }
  (std::make_index_sequence<Count>{});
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

bool view_tensor(nb::handle object, dltensor& view) {
  if (host.table->view(object.ptr(), &view) == 0) return true;
  PyErr_Clear();
  return false;
}

void run(const LaunchList& list) {
  if (!list.is_parallel()) return run_launches(list, 1);
  int threads = has_team() ? 0 : team_size();
  nb::gil_scoped_release unlocked;
  run_launches(list, threads);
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

  // Bytes from where the outputs come from.
  nb::object empty(int64_t bytes, nb::handle lend) {
    LaunchList none;
    Source source{pool_, lend};
    PythonCall call("empty", nb::tuple(), none, source);
    call.output(Dtype::u8, {bytes});
    return call.result();
  }

  // A C function whose arguments are all addresses and 64-bit integers, as those that Inductor generates.
  bool add_function(uintptr_t function, const std::vector<int64_t>& words) {
    if (words.size() > kMostWords) return false;
    auto call = [=](const Worker&) { call_with_words<kMostWords>(function, words); };
    list_.launches.push_back({"generated code", call, false});
    return true;
  }

  void replay() const {
    int threads = list_.is_parallel() ? team_size() : 1;
    nb::gil_scoped_release unlocked;
    run_launches(list_, threads);
  }

  int64_t nbytes() const { return pool_->nbytes() + list_.buffer_bytes + kLaunchBytes * list_.launches.size(); }

 private:
  static constexpr int64_t kLaunchBytes = 1024;  // about what a launch's copies of its arguments take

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
      return call_kernel(kernel, args, list, {});
    });
    names.append(kernel.op);
  }
  module.attr("ops") = names;
  module.def("torch_linear", [](const nb::args& args) {
    LaunchList list;
    return call_kernel({"linear", plan_torch_linear}, args, list, {});
  });
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("add", &Program::add)
      .def("empty", &Program::empty)
      .def("add_function", &Program::add_function)
      .def("replay", &Program::replay)
      .def_prop_ro("nbytes", &Program::nbytes);
  bind_changes(module);
  module.def("connect", connect);
  module.def("instruction_sets", instruction_sets, "Those that this CPU can run, fastest first.");
  module.def("thread_count", thread_count);
  module.def("team_size", team_size);
  module.def("with_team", call_with_team);
  module.def(
      "team_sizes_after",
      [](int wanted, const std::vector<std::pair<int64_t, int64_t>>& periods) {
        TeamSize size;
        std::vector<int> sizes;
        for (int64_t now = 1000 * TeamSize::kMillisecond; auto [worked, lost] : periods) {
          sizes.push_back(size.allowed(wanted, now));
          now += worked + lost;
          if (lost && sizes.back() > 1) size.stalled(sizes.back(), lost, now);
        }
        return sizes;
      },
      "For tests: the size in each of some periods, which are nanoseconds of work and then of a stall.");
  module.def("tune", [](int streams, bool bypasses, int64_t lead, int quantised_streams, int64_t quantised_lead,
                        bool groups, bool broadcasts) {
    tuning = {streams, bypasses, lead, quantised_streams, quantised_lead, groups, broadcasts};
  });
  module.def("force_threads", [](int threads) { forced_threads = threads; });
  module.def("set_pool_size", set_pool_size);
  module.def("release_threads", release_threads);
}
