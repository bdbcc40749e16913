// The ops on quantised weights. Their products are in coded_product.cpp and affine_product.cpp.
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

// Likewise for an Affine weight. The rest of it comes later in the arguments.
std::pair<Tensor, Tensor> affine_packing(Call& call, int64_t groups) {
  Tensor codes = call.input(Dtype::u8, {any, groups, any, 64}),
         scales = call.input(floating, {codes.shape[0], any, 2, kTile});
  accept(codes.shape[2] >= 4 && codes.shape[2] <= 8 && codes.shape[2] != 7);
  accept(codes.is_contiguous() && scales.is_contiguous());
  return {codes, scales};
}

void read_steps(Call& call, Weight& w) {
  w.steps = call.optional(Dtype::i8, {w.matrix.shape[0], w.matrix.shape[1], 2, kTile}), w.span = call.integer();
  accept(w.span > 0 && w.span < INT32_MAX && w.scales.shape[1] == ceil_div(w.matrix.shape[1], w.span));
  accept(w.steps.is_contiguous());
}

std::vector<Weight> quantised_weights(Call& call, const Tensor& x, bool stacked) {
  std::vector<Weight> weights;
  bool has_codes = false;
  call.each(nullptr, [&] {
    if (!stacked && call.is_reading("Dense")) return weights.push_back(dense_weight(call, x));
    bool is_affine = !call.is_reading("Quantised");
    accept(!is_affine || call.is_reading("Affine"));
    int64_t depth = x.shape[x.rank - 1];
    auto [codes, scales] = (is_affine ? affine_packing : packing)(call, ceil_div(depth, kGroup));
    int64_t outputs = call.integer();
    accept(outputs > 0 && outputs <= codes.shape[0] * kTile);
    int64_t tiles = ceil_div(outputs, kTile), matrices = codes.shape[0] / tiles;
    accept(codes.shape[0] % tiles == 0 && (stacked || matrices == 1));
    Weight all{codes, call.optional(x.dtype, {matrices * outputs}), outputs, scales};
    if (is_affine) read_steps(call, all), all.order = call.optional(Dtype::i64, {depth});
    accept(all.order.is_contiguous());
    auto part = [](const Tensor& t, int64_t i, int64_t count) { return t ? t.run(i, count) : t; };
    for (int64_t i = 0; i < matrices; ++i)
      weights.push_back({codes.run(i, tiles), part(all.bias, i, outputs), outputs, scales.run(i, tiles),
                         part(all.steps, i, tiles), all.order, all.span});
    has_codes = true;
  });
  accept(has_codes);
  return weights;
}

// As it is stored.
int code_at(const Tensor& codes, int64_t output, int64_t input) {
  int64_t bits = codes.shape[2], quad = input / 4 % 8, place = quad * (bits - 4);
  auto row = [&](int64_t index) {
    return read<uint8_t>(codes.at(output / kTile, input / kGroup, index, output % kTile * 4 + input % 4));
  };
  if (bits == 8) return row(quad);
  int top = bits == 4 ? 0 : row(4 + place / 8) >> place % 8 & ((1 << (bits - 4)) - 1);
  return (row(quad % 4) >> quad / 4 * 4 & 15) | top << 4;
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
        for (int64_t i = first; i < std::min<int64_t>(first + kGroup, hidden); ++i)
          write(out.at(token, i), (code_at(codes, id, i) - (1 << (bits - 1))) * scale);
      }
    }
  });
}

KERNEL(affine_embedding) {
  Tensor ids = call.input(Dtype::i64, {any});
  auto [codes, scales] = affine_packing(call, any);
  int64_t hidden = call.integer(), tokens = ids.shape[0];
  accept(hidden > 0 && hidden <= codes.shape[1] * kGroup && ceil_div(hidden, kGroup) == codes.shape[1]);
  Weight w{codes, {}, 0, scales};
  read_steps(call, w);
  Tensor out = call.output(Dtype::f32, {tokens, hidden});

  call.launch(tokens * hidden * 8, [=](const Worker& worker) {
    int middle = w.bits() > 5 ? 1 << (w.bits() - 1) : 0;
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      int64_t id = checked("token_ids", ids.integer(token), 0, w.matrix.shape[0] * kTile);
      for (int64_t group = 0; group * kGroup < hidden; ++group) {
        float factors[2];
        for (int i = 0; i < 2; ++i) {
          const char* scale = w.scales.at(id / kTile, group / w.span, i, id % kTile);
          factors[i] = with_type(w.scales.dtype, [&]<class T>(T) { return load<T>(scale, 1)[0]; });
          if (w.steps) factors[i] *= read<int8_t>(w.steps.at(id / kTile, group, i, id % kTile));
        }
        for (int64_t i = group * kGroup; i < std::min<int64_t>((group + 1) * kGroup, hidden); ++i) {
          float q = code_at(w.matrix, id, i) - middle;
          write(out.at(token, i), w.bits() == 6 ? q * factors[i / 16 % 2] : q * factors[0] - factors[1]);
        }
      }
    }
  });
}

}  // namespace
}  // namespace gs
