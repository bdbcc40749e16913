// Tensors cross to and from torch by DLPack's C exchange table, so the build needs no torch and a crossing costs tens
// of nanoseconds.
#pragma once

#include "call.h"
#include "pool.h"
#include "python.h"

namespace gs {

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

// Set once by `connect`. The objects live as long as torch does.
inline struct Host {
  const ExchangeTable* table;
  nb::handle tensor, parameter, ops, is_neg, thread_count;
  int cpu_quota;
} host;

inline Tensor tensor_of(const dltensor& view, Dtype dtype) {
  Tensor t{static_cast<char*>(view.data) + view.byte_offset, dtype, view.ndim};
  for (int dim = 0; dim < t.rank; ++dim) {
    t.shape[dim] = view.shape[dim];
    t.stride[dim] = view.strides[dim] * size_of(dtype);
  }
  return t;
}

// Subclasses and lazily negated views are declined: their memory does not hold their values.
inline Tensor view_of(nb::handle object, std::optional<Dtype> dtype, Shape shape) {
  accept(object.type().is(host.tensor) || object.type().is(host.parameter));
  dltensor view;
  accept(view_tensor(object, view));
  auto found = Dtype(std::find(std::begin(kCodes), std::end(kCodes), view.dtype) - kCodes);
  accept(!dtype ? found < Dtype::i64 : *dtype == Dtype::any_dtype ? found < *dtype : found == *dtype);
  accept(view.device.device_type == kCpu);
  accept(shape.size() ? view.ndim == int(shape.size()) : view.ndim >= 1 && view.ndim <= Tensor::kMaxRank);
  accept(view.data || std::find(view.shape, view.shape + view.ndim, 0) != view.shape + view.ndim);
  for (int dim = 0; int64_t size : shape) accept(view.shape[dim++] == size || size == any);
  // Real negated views are the imaginary parts of conjugates, so their elements are never adjacent.
  if (view.strides[view.ndim - 1] != 1) accept(host.is_neg(object).is(Py_False));
  return tensor_of(view, found);
}

// Where a capture's outputs come from. It is empty for a direct call.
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
      ask_for_huge_pages(data, bytes);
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

}  // namespace gs
