#include "lossless.h"

#include "matmul.h"

namespace gs {
namespace {

constexpr int64_t kStrip = 64;  // outputs that are finished together

struct PackedCopy {
  Tensor words, lowest, patches, bias;
  int64_t outputs;

  int64_t tiles() const { return words.shape[1]; }
};

// Tiles [begin, end) of one weight, whose outputs start at that column of `out`.
void multiply(const PackedCopy& copy, int64_t begin, int64_t end, const Vec* x, const Tensor& out, int64_t column) {
  const int64_t depth = copy.words.shape[2], tokens = out.shape[0];
  const auto *patches = reinterpret_cast<const Patch*>(copy.patches.data), *last = patches + copy.patches.shape[0];
  const Patch* first = std::ranges::lower_bound(patches, last, begin * depth * kPackedRows, {}, &Patch::place);
  PackedTile tile{.words = copy.words.at(0, begin),
                  .plane = copy.words.stride[0],
                  .column = begin * depth,
                  .depth = depth,
                  .lowest = uint32_t(copy.lowest.integer(0)),
                  .patch = first,
                  .patches_end = last};
  for (int64_t row = begin * kPackedRows, stop = std::min(end * kPackedRows, copy.outputs); row < stop; row += kStrip) {
    const int64_t width = std::min(kStrip, stop - row);
    float sums[kPackedTokens][kStrip] = {}, bias[kStrip];
    for (int64_t r = 0; r < width; r += kPackedRows, tile.words += depth * 4, tile.column += depth)
      packed_tile(tile, x, tokens, sums[0] + r, kStrip);
    if (copy.bias) load_row(bias, row_of(copy.bias, row), width);
    for (int64_t token = 0; token < tokens; ++token) {
      for (int64_t i = 0; copy.bias && i < width; ++i) sums[token][i] += bias[i];
      store_row(row_of(out, token, column + row), sums[token], width);
    }
  }
}

KERNEL(packed_linear) {
  Tensor x = call.input(Dtype::bf16, {any, any});
  const int64_t tokens = x.shape[0], depth = x.shape[1];
  std::vector<Weight> weights;
  std::vector<PackedCopy> copies;
  int64_t tiles = 0, outputs = 0;
  call.each("Packed", [&] {
    const Weight& weight = weights.emplace_back(dense_weight(call, x));
    Tensor words = call.input(Dtype::i32, {3, ceil_div(weight.outputs, kPackedRows), depth});
    Tensor lowest = call.input(Dtype::i64, {1}), patches = call.input(Dtype::i64, {any});
    accept(weight.matrix.is_dense(1) && words.is_contiguous() && patches.is_contiguous());
    copies.push_back({words, lowest, patches, weight.bias, weight.outputs});
    tiles += words.shape[1];
    outputs += weight.outputs;
  });
  if (tokens == 0 || tokens > kPackedTokens) return plan_linear_layer(call, x, std::move(weights));
  accept(tiles > 0 && depth > 0 && depth % kPackedColumns == 0);
  Tensor out = call.output(call.flag() ? Dtype::f32 : x.dtype, {tokens, outputs});
  Scratch<float> token = call.scratch(tokens * depth);
  call.launch(tokens * outputs * depth / 4, [=](const Worker& worker) {
    Vec* packed_token = reinterpret_cast<Vec*>(worker[token]);
    if constexpr (kHasPairDot)
      pack_tiles<BF16>(
          packed_token, [&](int64_t i) { return row_of(x, i); }, tokens, depth);
    else load_row(worker[token], row_of(x), depth);
    for (Range run; run = worker.claim(tiles, 1), run.begin < run.end;)
      for (int64_t tile = 0, column = 0; const PackedCopy& copy : copies) {
        int64_t begin = std::max<int64_t>(0, run.begin - tile), end = std::min(copy.tiles(), run.end - tile);
        if (begin < end) multiply(copy, begin, end, packed_token, out, column);
        tile += copy.tiles();
        column += copy.outputs;
      }
  });
}

}  // namespace
}  // namespace gs
