// Two ways to see that a model has changed. `identities` runs between any two tokens, and would be too slow in Python.
#include <nanobind/stl/vector.h>

#include "checksum.h"
#include "python.h"

namespace gs {
namespace {

// A step has just emptied the CPU's caches, so each object is prefetched some items before it is visited.
template <class Visit>
void each_in(nb::list list, Visit visit) {
  constexpr Py_ssize_t kPrefetchItems = 16;
  PyObject** items = PySequence_Fast_ITEMS(list.ptr());
  for (Py_ssize_t i = 0, count = PyList_GET_SIZE(list.ptr()); i < count; ++i) {
    if (i + kPrefetchItems < count) {
      __builtin_prefetch(items[i + kPrefetchItems]);
      __builtin_prefetch(&items[i + kPrefetchItems][1]);
    }
    visit(items[i]);
  }
}

nb::bytes identities(nb::list containers, nb::list objects, nb::list tensors) {
  std::vector<intptr_t> words;
  words.reserve(containers.size() + objects.size() + 8 * tensors.size());
  auto note = [&](auto... each) { (words.push_back(intptr_t(each)), ...); };
  each_in(containers, [&](PyObject* container) {
    if (!PyDict_Check(container)) {
      for (nb::handle item : nb::handle(container)) note(item.ptr());
      return note(0);
    }
#if PY_VERSION_HEX < 0x030C0000
    note(reinterpret_cast<PyDictObject*>(container)->ma_version_tag);  // of PEP 509
#else
    PyObject *key, *value;
    for (Py_ssize_t at = 0; PyDict_Next(container, &at, &key, &value);) note(key, value);
    note(0);
#endif
  });
  each_in(objects, [&](PyObject* object) { note(Py_TYPE(object)); });
  each_in(tensors, [&](PyObject* tensor) {
    dltensor view;
    if (view_tensor(tensor, view)) {
      intptr_t kind = view.device.device_type << 16 | view.dtype.code << 8 | view.dtype.bits;
      note(static_cast<char*>(view.data) + view.byte_offset, kind);
      for (int dim = 0; dim < view.ndim; ++dim) note(view.shape[dim], view.strides[dim]);
    }
    note(-1);
  });
  return nb::bytes(words.data(), words.size() * sizeof(intptr_t));
}

std::vector<uint64_t> checksums(nb::list tensors) {
  std::vector<std::span<const char>> runs;
  for (nb::handle tensor : tensors) {
    dltensor view;
    if (!view_tensor(tensor, view) || view.device.device_type != nb::device::cpu::value)
      throw nb::type_error("checksums takes plain tensors on the CPU");
    int64_t span = std::find(view.shape, view.shape + view.ndim, 0) == view.shape + view.ndim;
    for (int dim = 0; span && dim < view.ndim; ++dim) span += (view.shape[dim] - 1) * view.strides[dim];
    runs.emplace_back(static_cast<const char*>(view.data) + view.byte_offset, span * view.dtype.bits / 8);
  }
  std::vector<uint64_t> sums(runs.size());
  LaunchList list;
  list.launches.push_back(checksum_launch(runs, sums));
  run(list);
  return sums;
}

}  // namespace

void bind_changes(nb::module_& module) {
  module.def(
      "identities", identities,
      "Bytes that change with the items of some dicts and lists, other objects' classes, or tensors' addresses.");
  module.def("checksums", checksums, "A checksum of each tensor's memory, from its first element to its last.");
}

}  // namespace gs
