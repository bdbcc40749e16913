// rotate_groups: a fast Walsh-Hadamard transform, with its stages in the definition's order.
#include "piece.h"

namespace gs {
namespace {

// The stages whose pairs lie within one vector.
template <int Half = 1>
INLINE Vec butterflies(Vec x) {
  if constexpr (Half == kLanes) return x;
  else
    return butterflies<2 * Half>([&]<int... L>(std::integer_sequence<int, L...>) {
      Vec partners = __builtin_shufflevector(x, x, (L ^ Half)...);
      return partners + x * Vec{(L & Half ? -1.0f : 1.0f)...};
    }(std::make_integer_sequence<int, kLanes>{}));
}

INLINE void rotate_group(float* x, const float* factors) {
  constexpr int kVectors = kGroup / kLanes;
  Vec y[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) y[v] = butterflies(load(x + v * kLanes) * load(factors + v * kLanes));
  for (int half = 1; half < kVectors; half *= 2)
    for (int v = 0; v < kVectors; ++v)
      if (v & half) y[v] = std::exchange(y[v - half], y[v - half] + y[v]) - y[v];
  UNROLL for (int v = 0; v < kVectors; ++v) store(x + v * kLanes, y[v]);
}

KERNEL(rotate_groups) {
  Tensor x = call.input(floating, {any, any});
  int64_t tokens = x.shape[0], inputs = x.shape[1];
  Tensor factors = call.input(Dtype::f32, {inputs});
  accept(inputs % kGroup == 0);
  Tensor out = call.output(x.dtype, {tokens, inputs});
  auto values = call.scratch(inputs), multipliers = call.scratch(inputs);

  call.launch(tokens * inputs * 2, [=](const Worker& worker) {
    float *row = worker[values], *by = worker[multipliers];
    load_row(by, row_of(factors), inputs);
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      load_row(row, row_of(x, token), inputs);
      for (int64_t i = 0; i < inputs; i += kGroup) rotate_group(row + i, by + i);
      store_row(row_of(out, token), row, inputs);
    }
  });
}

}  // namespace
}  // namespace gs
