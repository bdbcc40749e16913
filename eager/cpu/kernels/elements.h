// Runs of elements of any dtype, as float32 or as int64.
#pragma once

#include <cmath>

#include "runtime/launch.h"

namespace gs {

constexpr bool is_floating(Dtype dtype) { return dtype < Dtype::i64; }

// Calls `body` with a value of the integer type that `dtype` names.
template <class Body>
INLINE void with_integer(Dtype dtype, Body body) {
  dtype == Dtype::i64   ? body(int64_t{})
  : dtype == Dtype::i32 ? body(int32_t{})
  : dtype == Dtype::i8  ? body(int8_t{})
                        : body(uint8_t{});
}

// Floats are written up to a whole vector, and the extra lanes may hold anything.
template <class Number>
void load_elements(Number* to, Strided from, int64_t count) {
  if constexpr (std::is_same_v<Number, float>) {
    if (from.step == 0 && count > 1) {
      load_elements(to, from, 1);
      Vec repeated = splat(to[0]);
      for (int64_t i = 0; i < count; i += kLanes) store(to + i, repeated);
      return;
    }
    if (is_floating(from.dtype)) return load_row(to, from, count);
    store(to + (count - 1) / kLanes * kLanes, Vec{});
  }
  with_integer(from.dtype, [&]<class T>(T) {
    if (from.step == sizeof(T))
      for (int64_t i = 0; i < count; ++i) to[i] = read<T>(from.data + i * sizeof(T));
    else
      for (int64_t i = 0; i < count; ++i) to[i] = read<T>(from.data + i * from.step);
  });
}

// An integer result is cut towards zero. `to` is floating only for floats.
template <class Number>
void store_elements(Strided to, const Number* from, int64_t count) {
  if constexpr (std::is_same_v<Number, float>)
    if (is_floating(to.dtype)) return store_row(to, from, count);
  if (to.dtype == Dtype::flag) {
    for (int64_t i = 0; i < count; ++i) write(to.data + i * to.step, uint8_t(from[i] != 0));
    return;
  }
  with_integer(to.dtype, [&]<class T>(T) {
    for (int64_t i = 0; i < count; ++i) {
      bool fits = std::is_integral_v<Number> || std::abs(float(from[i])) < 0x1p63f;
      write(to.data + i * to.step, T(fits ? int64_t(from[i]) : INT64_MIN));
    }
  });
}

// `to` and `from` have the same dtype. An empty tensor may have no address.
inline void copy_row(Strided to, Strided from, int64_t count) {
  int64_t size = size_of(to.dtype);
  if (count && to.step == size && from.step == size) return void(std::memmove(to.data, from.data, count * size));
  for (int64_t i = 0; i < count; ++i) std::memmove(to.data + i * to.step, from.data + i * from.step, size);
}

// Visits this thread's share of the rows along the last of four dims.
template <class Visit>
INLINE void each_row(const Tensor& t, Range rows, Visit visit) {
  if (rows.begin == rows.end) return;
  int64_t k = rows.begin % t.shape[2], j = rows.begin / t.shape[2] % t.shape[1];
  for (int64_t i = rows.begin / t.shape[2] / t.shape[1], row = rows.begin; row < rows.end; ++row) {
    visit(i, j, k);
    if (++k == t.shape[2] && (k = 0, ++j == t.shape[1])) {
      j = 0;
      ++i;
    }
  }
}

inline int64_t rows_of(const Tensor& t) { return t.shape[0] * t.shape[1] * t.shape[2]; }

}  // namespace gs
