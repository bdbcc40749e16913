// The ops on quantised weights. Their products are in coded_product.cpp.
#include "piece.h"

namespace gs {
namespace {

// Reads the codes and the scales that come next in the arguments.
std::pair<Tensor, Tensor> packing(Call& call, int64_t groups) {
  Tensor codes = call.input(Dtype::u8, {any, groups, any, 64});
  Tensor scales = call.input(Dtype::f16, {codes.shape[0], codes.shape[1], kTile});
  accept((codes.shape[2] == 4 || codes.shape[2] == 8) && codes.is_contiguous() && scales.is_contiguous());
  return {codes, scales};
}

std::vector<Weight> quantised_weights(Call& call, const Tensor& x, bool stacked) {
  std::vector<Weight> weights;
  call.each("Quantised", [&] {
    auto [codes, scales] = packing(call, ceil_div(x.shape[x.rank - 1], kGroup));
    int64_t outputs = call.integer();
    accept(outputs > 0 && outputs <= codes.shape[0] * kTile);
    int64_t tiles = ceil_div(outputs, kTile), matrices = codes.shape[0] / tiles;
    accept(codes.shape[0] % tiles == 0 && (stacked || matrices == 1));
    accept(weights.empty() || weights[0].bits() == codes.shape[2]);
    Tensor bias = call.optional(x.dtype, {matrices * outputs});
    for (int64_t i = 0; i < matrices; ++i)
      weights.push_back({codes.run(i, tiles), bias ? bias.run(i, outputs) : bias, outputs, scales.run(i, tiles)});
  });
  return weights;
}

KERNEL(quantised_linear) {
  Tensor x = call.input(floating, {any, any});
  plan_linear_layer(call, x, quantised_weights(call, x, false));
}

KERNEL(quantised_routed_linear) {
  Tensor x = call.input(floating, {any, any, any});
  plan_routed_layer(call, x, quantised_weights(call, x, true));
}

KERNEL(quantised_embedding) {
  Tensor ids = call.input(Dtype::i64, {any});
  auto [codes, scales] = packing(call, any);
  int64_t hidden = call.integer(), tokens = ids.shape[0], bits = codes.shape[2];
  accept(hidden > 0 && hidden <= codes.shape[1] * kGroup && ceil_div(hidden, kGroup) == codes.shape[1]);
  Tensor out = call.output(Dtype::f32, {tokens, hidden});

  call.launch(tokens * hidden * 8, [=, codes = codes, scales = scales](const Worker& worker) {
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      int64_t id = checked("token_ids", ids.integer(token), 0, codes.shape[0] * kTile);
      for (int64_t first = 0; first < hidden; first += kGroup) {
        float scale = load<F16>(scales.at(id / kTile, first / kGroup, id % kTile), 1)[0];
        for (int64_t i = 0; i < std::min<int64_t>(kGroup, hidden - first); ++i) {
          int code = read<uint8_t>(codes.at(id / kTile, first / kGroup, i / 4 & (bits - 1), id % kTile * 4 + i % 4));
          write(out.at(token, first + i), (bits == 8 ? code - 128 : (i < 16 ? code & 15 : code >> 4) - 8) * scale);
        }
      }
    }
  });
}

}  // namespace
}  // namespace gs
