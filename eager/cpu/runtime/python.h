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
// On as many threads as pay, and without the GIL.
void run(const LaunchList& list);

void bind_changes(nb::module_& module);

}  // namespace gs
