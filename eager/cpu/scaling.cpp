#include "call.h"

namespace gs {
namespace {

// Near zero the quotient would cancel, and the series does not.
INLINE Vec tanh(Vec x) {
  Vec square = x * x, series = splat(62.0f / 2835);
  for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fma(series, square, splat(term));
  return square < 0.0625f ? x * series : 1.0f - 2.0f / (exp(2.0f * x) + 1.0f);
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

}  // namespace
}  // namespace gs
