#include "activations.h"

#include "simd/lanes.h"
#include "torch_rows.h"

namespace gs {
namespace {

template <Vec (*Function)(Vec)>
void apply(float* x, const float* up, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec y = Function(load(x + i));
    store(x + i, up ? y * load(up + i) : y);
  }
}

auto function_of(std::string_view kind) {
  return kind == "silu"        ? apply<silu>
         : kind == "gelu"      ? apply<gelu>
         : kind == "gelu_tanh" ? apply<gelu_tanh>
         : kind == "relu"      ? apply<relu>
                               : nullptr;
}

void plan_activations(Call& call, bool gated, const TorchRows* torch = nullptr) {
  Tensor x = torch ? torch->rows : call.input(floating, {any, any});
  auto function = function_of(call.text());
  accept(function && !(gated && x.shape[1] % 2));
  int64_t tokens = x.shape[0], width = x.shape[1] / (gated ? 2 : 1);
  Tensor out = torch ? torch->output(call) : call.output(x.dtype, {tokens, width});
  auto gate = call.scratch(width), up = call.scratch(width);

  call.launch(tokens * width * 2, [=](const Worker& worker) {
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      load_row(worker[gate], row_of(x, token), width);
      if (gated) load_row(worker[up], row_of(x, token, width), width);
      function(worker[gate], gated ? worker[up] : nullptr, width);
      store_row(row_of(out, token), worker[gate], width);
    }
  });
}

KERNEL(activation) { plan_activations(call, false); }
KERNEL(gated_activation) { plan_activations(call, true); }

KERNEL(apply_gate) {
  Tensor x = call.input(floating, {any, any, any});
  int64_t tokens = x.shape[0], heads = x.shape[1], dims = x.shape[2];
  Tensor gates = call.input(x.dtype, {tokens, heads, dims});
  std::string_view kind = call.text();
  auto function = kind == "sigmoid" ? apply<sigmoid> : function_of(kind);
  accept(function);
  Tensor out = call.output(x.dtype, {tokens, heads * dims});
  auto gate = call.scratch(dims), up = call.scratch(dims);

  call.launch(tokens * heads * dims * 2, [=](const Worker& worker) {
    for (auto [i, end] = worker.share(tokens * heads); i < end; ++i) {
      load_row(worker[gate], row_of(gates, i / heads, i % heads), dims);
      load_row(worker[up], row_of(x, i / heads, i % heads), dims);
      function(worker[gate], worker[up], dims);
      store_row(row_of(out, i / heads, i % heads * dims), worker[gate], dims);
    }
  });
}

KERNEL(clamped_swiglu) {
  Tensor x = call.input(floating, {any, any});
  float alpha = call.number(), limit = call.number();
  accept(x.shape[1] % 2 == 0);
  int64_t tokens = x.shape[0], width = x.shape[1] / 2;
  Tensor out = call.output(x.dtype, {tokens, width});
  auto values = call.scratch(2 * width + kLanes);

  call.launch(tokens * width * 2, [=](const Worker& worker) {
    float* y = worker[values];
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      load_row(y, row_of(x, token), 2 * width);
      for (int64_t i = 0; i < width; i += kLanes) {
        auto [gate, up] = unzip(load(y + 2 * i), load(y + 2 * i + kLanes));
        gate = gate > limit ? splat(limit) : gate;
        up = up > limit ? splat(limit) : larger(splat(-limit), up);
        store(y + i, gate * sigmoid(gate * alpha) * (up + 1.0f));
      }
      store_row(row_of(out, token), y, width);
    }
  });
}

}  // namespace

void plan_torch_activation(Call& call) {
  TorchRows torch(call);
  plan_activations(call, false, &torch);
}

}  // namespace gs
