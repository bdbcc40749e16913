// `linear`, and the reading of Dense weights that other layers share. The arithmetic is in matmul.cpp.
#include "matmul.h"

namespace gs {

Weight dense_weight(Call& call, const Tensor& x) {
  Tensor matrix = call.input(x.dtype, {any, x.shape[x.rank - 1]});
  return {matrix, call.optional(x.dtype, {matrix.shape[0]}), matrix.shape[0]};
}

std::vector<Weight> dense_weights(Call& call, const Tensor& x, bool stacked) {
  std::vector<Weight> weights;
  weights.reserve(3);
  call.each("Dense", [&] {
    if (!stacked) return weights.push_back(dense_weight(call, x));
    Tensor matrix = call.input(x.dtype, {any, any, x.shape[x.rank - 1]});
    Tensor bias = call.optional(x.dtype, {matrix.shape[0], matrix.shape[1]});
    for (int64_t i = 0; i < matrix.shape[0]; ++i)
      weights.push_back({matrix.entry(i), bias ? bias.entry(i) : bias, matrix.shape[1]});
  });
  return weights;
}

void plan_linear_layer(Call& call, const Tensor& x, std::vector<Weight> weights, bool is_bulk) {
  int64_t outputs = 0, parts = weights.size();
  accept(parts > 0);
  for (const Weight& weight : weights) outputs += weight.outputs;
  Tensor out = call.output(call.flag() ? Dtype::f32 : x.dtype, {x.shape[0], outputs});
  launch_matmul(call, {.x = x.unsqueezed(),
                       .out = out.unsqueezed(),
                       .weights = std::move(weights),
                       .parts = parts,
                       .is_bulk = is_bulk});
}

void plan_torch_linear(Call& call) {
  int64_t rank = call.integer(), max_tokens = call.integer();
  Tensor x = rank == 3 ? call.input(floating, {any, any, any}) : call.input(floating, {any, any}).unsqueezed();
  auto [rows, columns, depth, _] = x.shape;
  Tensor matrix = call.input(x.dtype, {any, depth});
  int64_t tokens = rows * columns, outputs = matrix.shape[0];
  Weight weight{matrix, call.optional(x.dtype, {outputs}), outputs};
  accept(tokens <= max_tokens && tokens * outputs * depth > 0);
  accept(rows == 1 || columns == 1 || x.stride[0] == columns * x.stride[1]);
  Tensor out = rank == 3 ? call.output(x.dtype, {rows, columns, outputs}) : call.output(x.dtype, {rows, outputs});
  x = {x.data, x.dtype, 3, {tokens, 1, depth}, {x.stride[columns > 1], 0, x.stride[2]}};
  out = {out.data, x.dtype, 3, {tokens, 1, outputs}, {outputs * size_of(x.dtype), 0, size_of(x.dtype)}};
  launch_matmul(call, {.x = x, .out = out, .weights = {weight}, .parts = 1});
}

namespace {

KERNEL(linear) {
  Tensor x = call.input(floating, {any, any});
  plan_linear_layer(call, x, dense_weights(call, x, false));
}

KERNEL(bulk_linear) {
  Tensor x = call.input(floating, {any, any});
  plan_linear_layer(call, x, dense_weights(call, x, false), true);
}

}  // namespace
}  // namespace gs
