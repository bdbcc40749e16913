// What the files that know about Python share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "launch.h"

namespace gs {

namespace nb = nanobind;
using nb::dlpack::dltensor;

// False for an object that is not a tensor with strides and memory.
bool view_tensor(nb::handle object, dltensor& view);
// Runs the launches on as many threads as are worth having, and without the GIL.
void run(const LaunchList& list);

void bind_changes(nb::module_& module);

}  // namespace gs
