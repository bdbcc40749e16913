// The ops on quantised weights. Their matmuls are in symmetric_matmul.cpp and affine_matmul.cpp.
#include "codes.h"
#include "piece.h"

namespace gs {
namespace {

// Reads the codes and the scales that come next in the arguments. The scales' shape depends on the span, which comes
// later, so `read_levels` checks it.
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

void read_steps_and_span(Call& call, Weight& w) {
  w.steps = call.optional(Dtype::i8, {w.matrix.shape[0], w.matrix.shape[1], any, kTile});
  w.span = call.integer();
}

// Reads the last field, and declines a weight that is not in the form that its fields name.
void read_levels(Call& call, Weight& w, int64_t inputs) {
  w.levels = call.optional(Dtype::i8, {16});
  int64_t tiles = w.matrix.shape[0], groups = w.matrix.shape[1], bits = w.bits(), factors = w.levels ? 1 : 2;
  accept(inputs > 0 && inputs <= groups * kGroup && ceil_div(inputs, kGroup) == groups);
  if (w.span == 0) {
    accept((bits == 4 || bits == 8) && !w.steps && !w.levels);
    accept(w.scales.dtype == Dtype::f16 && has_shape(w.scales, {tiles, groups, kTile}));
    return;
  }
  accept(w.levels ? bits == 4 && w.levels.is_contiguous() : (bits >= 2 && bits <= 6) || bits == 8);
  accept(w.steps ? w.steps.is_contiguous() && w.steps.shape[2] == factors : bits != 2);
  accept(w.span > 0 && w.span < INT32_MAX && has_shape(w.scales, {tiles, ceil_div(groups, w.span), factors, kTile}));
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
    read_steps_and_span(call, all);
    all.order = call.optional(Dtype::i64, {depth});
    read_levels(call, all, depth);
    accept(!all.order || (all.span > 0 && all.order.is_contiguous()));
    auto part = [](const Tensor& t, int64_t i, int64_t count) { return t ? t.run(i, count) : t; };
    for (int64_t i = 0; i < matrices; ++i)
      weights.push_back({.matrix = all.matrix.run(i, tiles),
                         .bias = part(all.bias, i, outputs),
                         .outputs = outputs,
                         .scales = all.scales.run(i, tiles),
                         .steps = part(all.steps, i, tiles),
                         .order = all.order,
                         .levels = all.levels,
                         .span = all.span});
    has_codes = true;
  });
  accept(has_codes);
  return weights;
}

// One code, as it is stored.
INLINE int code_at(const Tensor& codes, int64_t output, int64_t input) {
  const int bits = codes.shape[2], quad = input / 4 % 8;
  int code = 0;
  for (CodeField field : {low_field(bits, quad), top_field(bits, quad)}) {
    uint8_t byte = read<uint8_t>(codes.at(output / kTile, input / kGroup, field.row, output % kTile * 4 + input % 4));
    code |= (byte >> field.shift & field.mask() & 255) << field.place;
  }
  return code;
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
  const bool is_halved = bits == 3 || bits == 6;
  const int middle = is_halved || bits == 8 ? 1 << (bits - 1) : 0;
  for (int64_t group = 0; group * kGroup < hidden; ++group) {
    float scales[2] = {};
    int steps[2] = {1, 1};
    for (int i = 0; i < table.scales.shape[2]; ++i) {
      const char* scale = table.scales.at(id / kTile, group / table.span, i, id % kTile);
      scales[i] = with_type(table.scales.dtype, [&]<class T>(T) { return load<T>(scale, 1)[0]; });
      if (table.steps) steps[i] = read<int8_t>(table.steps.at(id / kTile, group, i, id % kTile));
    }
    for (int64_t i = group * kGroup; i < std::min<int64_t>((group + 1) * kGroup, hidden); ++i) {
      const int code = code_at(table.matrix, id, i), half = i / 16 % 2;
      const float q = table.levels ? read<int8_t>(table.levels.at(code)) : code - middle;
      write(out.at(token, i), is_halved   ? q * (scales[half] * steps[half])
                              : bits == 2 ? q * (scales[0] * (steps[half] & 15)) - scales[1] * (steps[half] >> 4 & 15)
                                          : q * (scales[0] * steps[0]) - scales[1] * steps[1]);
    }
  }
}

KERNEL(quantised_embedding) {
  Tensor ids = call.input(Dtype::i64, {any});
  Weight table = read_codes_and_scales(call);
  int64_t hidden = call.integer(), tokens = ids.shape[0];
  read_steps_and_span(call, table);
  read_levels(call, table, hidden);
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
