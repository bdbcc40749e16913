// A view of someone else's memory, and the way rows of any dtype and stride become float32 and go back.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "simd/vec.h"

namespace gs {

enum class Dtype { f32, bf16, f16, i64, i32, u8, i8, flag, any_dtype };

constexpr int64_t size_of(Dtype dtype) {
  return dtype == Dtype::i64 ? 8 : dtype == Dtype::f32 || dtype == Dtype::i32 ? 4 : dtype >= Dtype::u8 ? 1 : 2;
}
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Calls `body` with a value of the floating type that `dtype` names.
template <class Body>
INLINE auto with_type(Dtype dtype, Body body) {
  return dtype == Dtype::bf16 ? body(BF16{}) : dtype == Dtype::f16 ? body(F16{}) : body(float{});
}

struct Tensor {
  static constexpr int kMaxRank = 4;

  char* data = nullptr;
  Dtype dtype = Dtype::f32;
  int rank = 0;  // 0 for an optional argument that was not given
  int64_t shape[kMaxRank] = {};
  int64_t stride[kMaxRank] = {};  // in bytes

  explicit operator bool() const { return rank > 0; }
  char* at(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2] + l * stride[3];
  }
  int64_t integer(int64_t i, int64_t j = 0, int64_t k = 0) const { return read<int64_t>(at(i, j, k)); }
  float real(int64_t i) const { return read<float>(at(i)); }
  bool is_dense(int dim) const { return shape[dim] == 1 || stride[dim] == size_of(dtype); }

  bool is_contiguous() const {
    for (int64_t dim = rank - 1, step = size_of(dtype); dim >= 0; step *= shape[dim--])
      if (shape[dim] > 1 && stride[dim] != step) return false;
    return true;
  }

  // The i-th run of `count` entries.
  Tensor run(int64_t i, int64_t count) const {
    Tensor t = *this;
    t.data = at(i * count);
    t.shape[0] = count;
    return t;
  }

  // As t[i], t[:, None] and t[:, begin : begin + count] in torch.
  Tensor entry(int64_t i) const {
    return {at(i), dtype, rank - 1, {shape[1], shape[2], shape[3]}, {stride[1], stride[2], stride[3]}};
  }
  Tensor unsqueezed() const { return {data, dtype, 3, {shape[0], 1, shape[1]}, {stride[0], 0, stride[1]}}; }
  Tensor columns(int64_t begin, int64_t count) const {
    return {at(0, begin), dtype, 2, {shape[0], count}, {stride[0], stride[1]}};
  }
};

// Elements that lie `step` bytes apart.
struct Strided {
  char* data;
  Dtype dtype;
  int64_t step;
};

// The elements along the last dim of `t`, from the given index on.
INLINE Strided row_of(const Tensor& t, int64_t i = 0, int64_t j = 0, int64_t k = 0, int64_t l = 0) {
  return {t.at(i, j, k, l), t.dtype, t.stride[t.rank - 1]};
}

// Widens `count` elements into `to`, and fills the last vector with zeros.
inline void load_row(float* to, Strided from, int64_t count) {
  with_type(from.dtype, [&]<class T>(T) {
    int64_t i = 0;
    if (from.step == sizeof(T))
      for (; i + kLanes <= count; i += kLanes) store(to + i, load<T>(from.data + i * sizeof(T)));
    for (; i < count; i += kLanes) {
      T lanes[kLanes] = {};
      for (int64_t l = 0; l < std::min<int64_t>(kLanes, count - i); ++l)
        lanes[l] = read<T>(from.data + (i + l) * from.step);
      store(to + i, load<T>(lanes));
    }
  });
}

// Rounds `count` floats into `to`, writing nothing past them. `from` must be readable to a whole vector.
template <class T>
INLINE void store_row(Strided to, const float* from, int64_t count) {
  int64_t i = 0;
  if (to.step == sizeof(T)) {
    for (; i + 2 * kLanes <= count; i += 2 * kLanes)
      store_two<T>(to.data + i * sizeof(T), load(from + i), load(from + i + kLanes));
    if (i + kLanes <= count) {
      store<T>(to.data + i * sizeof(T), load(from + i));
      i += kLanes;
    }
  }
  for (; i < count; i += kLanes) {
    T lanes[kLanes];
    store<T>(lanes, load(from + i));
    for (int64_t l = 0; l < std::min<int64_t>(kLanes, count - i); ++l) write(to.data + (i + l) * to.step, lanes[l]);
  }
}

inline void store_row(Strided to, const float* from, int64_t count) {
  with_type(to.dtype, [&]<class T>(T) { store_row<T>(to, from, count); });
}

// Returns `value` if it is in [low, end). Every index read from a tensor passes here before it is used.
inline int64_t checked(const char* name, int64_t value, int64_t low, int64_t end) {
  if (value < low || value >= end) [[unlikely]]
    throw std::out_of_range(std::string(name) + " holds " + std::to_string(value) + ", but must be at least " +
                            std::to_string(low) + " and below " + std::to_string(end));
  return value;
}

}  // namespace gs
