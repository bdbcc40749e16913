#include "activations.h"
#include <cmath>

#include "runtime/call.h"

namespace gs {
namespace {

KERNEL(position_scales) {
  Tensor positions = call.input(Dtype::i64, {any});
  float growth = call.number();
  int64_t period = call.integer(), tokens = positions.shape[0];
  accept(period > 0);
  Tensor out = call.output(Dtype::f32, {tokens, 1});

  call.launch(tokens, [=](const Worker& worker) {
    for (auto [i, end] = worker.share(tokens); i < end; ++i)
      write(out.at(i), 1 + growth * std::log(1 + float(positions.integer(i) / period)));
  });
}

KERNEL(rescale) {
  Tensor x = call.input(floating, {any, any});
  float scale = call.number();
  bool is_capped = !call.skip_none();
  float cap = is_capped ? call.number() : 0;
  int64_t tokens = x.shape[0], width = x.shape[1];
  Tensor out = call.output(Dtype::f32, {tokens, width});
  auto values = call.scratch(width);

  call.launch(tokens * width, [=](const Worker& worker) {
    float* y = worker[values];
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      load_row(y, row_of(x, token), width);
      for (int64_t i = 0; i < width; i += kLanes) {
        Vec scaled = load(y + i) * scale;
        store(y + i, is_capped ? tanh(scaled / cap) * cap : scaled);
      }
      store_row(row_of(out, token), y, width);
    }
  });
}

KERNEL(update_residual) {
  Tensor residual = call.updated(Dtype::f32, {any, any});
  int64_t tokens = residual.shape[0], hidden = residual.shape[1];
  std::string_view name = call.text();
  accept(name == "bfloat16" || name == "float16" || name == "float32");
  Tensor x = call.optional(floating, {tokens, hidden}), scale = call.optional(floating, {1});
  Tensor out = call.output(name == "bfloat16"  ? Dtype::bf16
                           : name == "float16" ? Dtype::f16
                                               : Dtype::f32,
                           {tokens, hidden});
  auto sums = call.scratch(hidden), terms = call.scratch(hidden);

  call.launch(tokens * hidden, [=](const Worker& worker) {
    float *sum = worker[sums], *term = worker[terms], factor[kLanes] = {1};
    if (scale) load_row(factor, row_of(scale), 1);
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      load_row(sum, row_of(residual, token), hidden);
      if (x) load_row(term, row_of(x, token), hidden);
      for (int64_t i = 0; i < hidden; i += kLanes)
        store(sum + i, (x ? load(sum + i) + load(term + i) : load(sum + i)) * factor[0]);
      store_row(row_of(residual, token), sum, hidden);
      store_row(row_of(out, token), sum, hidden);
    }
  });
}

}  // namespace
}  // namespace gs
