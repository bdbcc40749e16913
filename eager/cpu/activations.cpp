#include "activations.h"

#include "call.h"

namespace gs {
namespace {

template <Vec (*Function)(Vec)>
void apply(float* x, const float* up, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec y = Function(load(x + i));
    store(x + i, up ? y * load(up + i) : y);
  }
}

void plan_activations(Call& call, bool gated) {
  Tensor x = call.input(floating, {any, any});
  std::string_view kind = call.text();
  auto function = kind == "silu"        ? apply<silu>
                  : kind == "gelu"      ? apply<gelu>
                  : kind == "gelu_tanh" ? apply<gelu_tanh>
                  : kind == "relu"      ? apply<relu>
                                        : nullptr;
  accept(function && !(gated && x.shape[1] % 2));
  int64_t tokens = x.shape[0], width = x.shape[1] / (gated ? 2 : 1);
  Tensor out = call.output(x.dtype, {tokens, width});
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

}  // namespace
}  // namespace gs
