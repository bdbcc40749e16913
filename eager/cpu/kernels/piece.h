// One thread's part of a matmul, and its working memory.
#pragma once

#include "matmul.h"

namespace gs {

constexpr int64_t kSumsBytes = 32 * 1024;  // the least room that a plan has for sums

// Places [first, first + count), in the order that sorts them by expert.
struct Block {
  int64_t expert, first, count;
};

struct MatmulPlan : Matmul {
  int64_t block;    // places in a block
  int64_t unit;     // columns in a unit of work
  int64_t units;    // in all of one expert's weights
  int64_t min_run;  // units that a thread takes at once: weights stored [in, out] are read well only in wide runs
  int64_t memory_bound_tokens;  // up to this many tokens, a matmul is limited by reading the weights
  bool broadcasts;              // see broadcast.cpp
  Scratch<float> tokens, sums, panel, row_copy;
  Scratch<Vec> carry;
  Scratch<int64_t> places, ends;
  Scratch<Block> blocks;
};

// A block of places, and the columns [begin, end) of one weight.
struct Piece {
  const MatmulPlan& plan;
  const Worker& worker;
  const int64_t* places;
  int64_t count;
  const Weight& weight;
  int64_t out_column, begin, end;

  Strided input(int64_t token, int64_t column = 0) const { return plan.row(plan.x, places[token], column); }

  // For `finish`, which would otherwise wait for each line that it writes.
  void prefetch_output(int64_t token, int64_t column, int64_t width) const {
    Strided out = plan.row(plan.out, places[token], out_column + column);
    for (int64_t line = 0; line < width * out.step; line += kCacheLine) __builtin_prefetch(out.data + line, 0, 2);
  }

  // Adds the bias to sums [count, width], and rounds them into the output.
  void finish(float* sums, int64_t stride, int64_t column, int64_t width) const {
    float* other = worker[plan.panel];
    const bool has_bias = bool(weight.bias);
    if (has_bias) load_row(other, row_of(weight.bias, column), width);
    with_type(plan.out.dtype, [&, count = count, first = out_column + column]<class T>(T) {
      for (int64_t token = 0; token < count; ++token, sums += stride) {
        Strided out = plan.row(plan.out, places[token], first);
        if (has_bias)
          for (int64_t i = 0; i < width; i += kLanes) store(sums + i, load(sums + i) + load(other + i));
        store_row<T>(out, sums, width);
      }
    });
  }
};

// For one tile of tokens: it takes a row from each of `Rows` runs of columns, so that memory is read as so many
// streams. `tile` gets those rows, where their sums go, and the stride of those.
template <int Rows>
INLINE void along_streams(const Piece& piece, int64_t max_tokens, auto tile) {
  const int64_t stride = kSumsBytes / 4 / 2 / max_tokens;  // columns; the sums are held in two orders
  const int64_t max_columns = ((stride / Rows - 3) | 1) * Rows;
  const Tensor& matrix = piece.weight.matrix;
  float *mixed = piece.worker[piece.plan.sums], *sums = mixed + max_tokens * stride;
  for (int64_t strip = piece.begin; strip < piece.end; strip += max_columns) {
    // An odd number of rows apart, the streams do not meet in the caches' sets.
    int64_t width = std::min(max_columns, piece.end - strip), run = ceil_div(width, Rows) | 1;
    for (int64_t i = 0; i < run; ++i)
      tile([&](int r) { return matrix.at(strip + std::min(r * run + i, width - 1)); }, mixed + i * Rows, stride);
    for (int64_t token = 0; token < piece.count; ++token)
      for (int r = 0; r < Rows; ++r)
        for (int64_t i = 0; i < run; ++i) sums[token * stride + r * run + i] = mixed[token * stride + i * Rows + r];
    piece.finish(sums, stride, strip, width);
  }
}

// For `bulk_linear`. Only AVX2 has this path, since elsewhere broadcast.cpp serves many tokens.
constexpr bool kHasBulk = kLanes == 8;
constexpr int64_t kBulkTokens = 80;  // the most in a block
constexpr int64_t kBulkStride = kBulkTokens + 2 * kLanes;
constexpr int64_t kBulkColumns = 192;  // whose sums are carried between slabs
constexpr int64_t kBulkPart = 48;      // columns that are finished together
void pack_for_bulk(const Piece& piece);
void multiply_in_bulk(const Piece& piece);

constexpr int kGroup = 32;  // inputs that share a scale
constexpr int kTile = 16;   // outputs that lie side by side
constexpr int64_t kQuantisedUnit = 32;

// For a weight in the symmetric form. A block's tokens are quantised once, for all of its pieces.
void quantise_for_symmetric(const Piece& piece);
void multiply_symmetric(const Piece& piece);

// Likewise for the affine form. Its unpacked groups go in the plan's panel.
constexpr int64_t kPanelBytes = 32 * 1024;
void quantise_for_affine(const Piece& piece);
void multiply_affine(const Piece& piece);

// Likewise for MXFP4.
void unzip_tokens(const Piece& piece);
void multiply_mxfp4(const Piece& piece);

}  // namespace gs
