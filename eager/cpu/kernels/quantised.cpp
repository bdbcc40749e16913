// The ops on quantised weights. Their matmuls are in symmetric_matmul.cpp and affine_matmul.cpp.
#include "piece.h"

namespace gs {
namespace {

// Reads the codes and the scales that come next in the arguments. The scales' shape depends on the span, which comes
// later, so `read_steps_and_span` checks it.
Weight read_codes_and_scales(Call& call) {
  Weight w{};
  w.matrix = call.input(Dtype::u8, {any, any, any, 64});
  w.scales = call.input(floating, any_rank);
  accept(w.matrix.is_contiguous() && w.scales.is_contiguous());
  return w;
}

bool has_shape(const Tensor& t, Shape shape) {
  return t.rank == int(shape.size()) && std::equal(shape.begin(), shape.end(), t.shape);
}

// Reads the steps and the span, and declines a weight that is not in the form that its span names.
void read_steps_and_span(Call& call, Weight& w, int64_t inputs) {
  int64_t tiles = w.matrix.shape[0], groups = w.matrix.shape[1], bits = w.bits();
  w.steps = call.optional(Dtype::i8, {tiles, groups, 2, kTile});
  w.span = call.integer();
  accept(inputs > 0 && inputs <= groups * kGroup && ceil_div(inputs, kGroup) == groups);
  if (w.span == 0) {
    accept((bits == 4 || bits == 8) && !w.steps);
    accept(w.scales.dtype == Dtype::f16 && has_shape(w.scales, {tiles, groups, kTile}));
  } else {
    accept((bits == 4 || bits == 5 || bits == 6 || bits == 8) && w.steps.is_contiguous());
    accept(w.span > 0 && w.span < INT32_MAX && has_shape(w.scales, {tiles, ceil_div(groups, w.span), 2, kTile}));
  }
}

// Reads the next argument, a list of Quantised. Each stack gives all of its matrices. A list of single matrices may
// have Dense ones too.
std::vector<Weight> quantised_weights(Call& call, const Tensor& x, bool stacked) {
  std::vector<Weight> weights;
  bool has_codes = false;
  call.each(nullptr, [&] {
    if (!stacked && call.is_reading("Dense")) return weights.push_back(dense_weight(call, x));
    accept(call.is_reading("Quantised"));
    int64_t depth = x.shape[x.rank - 1];
    Weight all = read_codes_and_scales(call);
    int64_t outputs = call.integer(), all_tiles = all.matrix.shape[0];
    accept(outputs > 0 && outputs <= all_tiles * kTile);
    int64_t tiles = ceil_div(outputs, kTile), matrices = all_tiles / tiles;
    accept(all_tiles % tiles == 0 && (stacked || matrices == 1));
    all.bias = call.optional(x.dtype, {matrices * outputs});
    read_steps_and_span(call, all, depth);
    all.order = call.optional(Dtype::i64, {depth});
    accept(!all.order || (all.span > 0 && all.order.is_contiguous()));
    auto part = [](const Tensor& t, int64_t i, int64_t count) { return t ? t.run(i, count) : t; };
    for (int64_t i = 0; i < matrices; ++i)
      weights.push_back({.matrix = all.matrix.run(i, tiles),
                         .bias = part(all.bias, i, outputs),
                         .outputs = outputs,
                         .scales = all.scales.run(i, tiles),
                         .steps = part(all.steps, i, tiles),
                         .order = all.order,
                         .span = all.span});
    has_codes = true;
  });
  accept(has_codes);
  return weights;
}

// One code, as it is stored.
INLINE int code_at(const Tensor& codes, int64_t output, int64_t input) {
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

void dequantise_symmetric_row(const Weight& table, int64_t id, const Tensor& out, int64_t token) {
  const int64_t hidden = out.shape[1], bits = table.bits();
  for (int64_t first = 0; first < hidden; first += kGroup) {
    float scale = load<F16>(table.scales.at(id / kTile, first / kGroup, id % kTile), 1)[0];
    for (int64_t i = first; i < std::min<int64_t>(first + kGroup, hidden); ++i)
      write(out.at(token, i), (code_at(table.matrix, id, i) - (1 << (bits - 1))) * scale);
  }
}

void dequantise_affine_row(const Weight& table, int64_t id, const Tensor& out, int64_t token) {
  const int64_t hidden = out.shape[1], bits = table.bits();
  const int middle = bits > 5 ? 1 << (bits - 1) : 0;
  for (int64_t group = 0; group * kGroup < hidden; ++group) {
    float factors[2];
    for (int i = 0; i < 2; ++i) {
      const char* scale = table.scales.at(id / kTile, group / table.span, i, id % kTile);
      factors[i] = with_type(table.scales.dtype, [&]<class T>(T) { return load<T>(scale, 1)[0]; });
      if (table.steps) factors[i] *= read<int8_t>(table.steps.at(id / kTile, group, i, id % kTile));
    }
    for (int64_t i = group * kGroup; i < std::min<int64_t>((group + 1) * kGroup, hidden); ++i) {
      float q = code_at(table.matrix, id, i) - middle;
      write(out.at(token, i), bits == 6 ? q * factors[i / 16 % 2] : q * factors[0] - factors[1]);
    }
  }
}

KERNEL(quantised_embedding) {
  Tensor ids = call.input(Dtype::i64, {any});
  Weight table = read_codes_and_scales(call);
  int64_t hidden = call.integer(), tokens = ids.shape[0];
  read_steps_and_span(call, table, hidden);
  Tensor out = call.output(Dtype::f32, {tokens, hidden});

  call.launch(tokens * hidden * 8, [=](const Worker& worker) {
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      int64_t id = checked("token_ids", ids.integer(token), 0, table.matrix.shape[0] * kTile);
      if (table.span == 0) dequantise_symmetric_row(table, id, out, token);
      else dequantise_affine_row(table, id, out, token);
    }
  });
}

}  // namespace
}  // namespace gs
