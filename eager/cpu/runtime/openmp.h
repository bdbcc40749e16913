// The OpenMP runtime that torch has loaded. The kernels link none: a second one would spin against torch's threads, and
// on macOS would abort the process. GNU's, LLVM's and Intel's runtimes all have these entry points.
#pragma once

#include <dlfcn.h>

namespace gs {

// Until `find` succeeds, these are the functions of a runtime with one thread.
struct OpenMp {
  using Body = void (*)(void*);
  static constexpr int kSoftPause = 1;

  void (*parallel)(Body, void* data, unsigned threads, unsigned flags) = [](Body body, void* data, unsigned, unsigned) {
    body(data);
  };
  int (*thread_num)() = [] { return 0; };
  int (*num_procs)() = [] { return 1; };
  void (*set_num_threads)(int) = [](int) {};
  int (*pause_resources)(int kind) = [](int) { return 0; };

  // Looks among the dependencies of a library that is already loaded. Returns the runtime's file, or null.
  const char* find(const char* library) {
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    auto bind = [&]<class F>(F& function, const char* name) {
      return function = reinterpret_cast<F>(dlsym(handle, name));
    };
    OpenMp found;
    Dl_info where;
    if (!handle || !bind(found.parallel, "GOMP_parallel") || !bind(found.thread_num, "omp_get_thread_num") ||
        !bind(found.num_procs, "omp_get_num_procs") || !bind(found.set_num_threads, "omp_set_num_threads") ||
        !bind(found.pause_resources, "omp_pause_resource_all") ||
        !dladdr(reinterpret_cast<void*>(found.parallel), &where))
      return nullptr;
    *this = found;
    return where.dli_fname;
  }
};

inline OpenMp openmp;

}  // namespace gs
