// The Python module: one function for each kernel, and the settings that Python may change.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#if defined(__linux__)
#include <sys/auxv.h>
#endif

#include "kernels/matmul.h"
#include "kernels/torch_rows.h"
#include "openmp.h"
#include "program.h"
#include "team_size.h"
#include "tuning.h"

namespace gs {
namespace {

nb::object call_with_team(nb::handle function) {
  nb::object result;
  with_team(team_size(), [&] { result = function(); });
  return result;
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
  auto as_torch = [&](const char* name, Kernel kernel) {
    module.def(name, [kernel](const nb::args& args) {
      LaunchList list;
      return call_kernel(kernel, args, list, {});
    });
  };
  as_torch("torch_linear", {"linear", plan_torch_linear});
  as_torch("torch_layer_norm", {"layer_norm", plan_torch_layer_norm});
  as_torch("torch_activation", {"activation", plan_torch_activation});
  nb::class_<Program>(module, "Program")
      .def(nb::init<>())
      .def("add", &Program::add)
      .def("empty", &Program::empty)
      .def("add_function", &Program::add_function)
      .def("replay", &Program::replay)
      .def("launch_ops", &Program::launch_ops)
      .def("replay_launch", &Program::replay_launch)
      .def_prop_ro("nbytes", &Program::nbytes);
  bind_changes(module);
  module.def("connect", connect);
  module.def(
      "share_openmp", [](const char* library) { return openmp.find(library); },
      "Take threads from the OpenMP runtime that a loaded library uses. Returns its file, or None if there is none.");
  module.def("instruction_sets", instruction_sets, "The instruction sets that this CPU can run, fastest first.");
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
  module.def("tune", [](int streams, int cache_level, int64_t prefetch_bytes, int quantised_streams,
                        int quantised_cache_level, int64_t quantised_prefetch_bytes, int batches, bool broadcasts) {
    tuning = {streams,
              cache_level,
              prefetch_bytes,
              quantised_streams,
              quantised_cache_level,
              quantised_prefetch_bytes,
              Batches(batches),
              broadcasts};
  });
  module.def("force_threads", [](int threads) { forced_threads = threads; });
  module.def("set_pool_size", set_pool_size);
  module.def("release_threads", release_threads);
}
