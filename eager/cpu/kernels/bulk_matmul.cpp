// Many tokens times weights stored [out, in], with a vector's lanes along the tokens. The weights are broadcast where
// they lie, so only the tokens are packed and nothing is summed across lanes. Each output takes a slab's terms one by
// one, and adds up the slabs in order. That holds for any number of tokens, but it is not the order of dots.h.
#include "piece.h"
#include "simd/lanes.h"

namespace gs {
namespace {

constexpr int kRows = 6, kVectors = 2;
constexpr int64_t kPanelTokens = kVectors * kLanes;
constexpr int64_t kMaxSlab = 768;  // inputs. A tile's weights stay in L1, and a block's tokens in L2.

struct Tile {
  const float* rows[kRows];
  const Vec* x;  // [input][vector]
  int64_t depth;
  float* sums;  // [row][token]
  bool resumes;
  const char* upcoming;  // half of the next tile's rows. Each four inputs prefetch `prefetch_step` bytes of them.
  int64_t row_stride, prefetch_step;
};

template <int Vectors>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  Vec sums[kRows][Vectors] = {};
  const Vec* x = tile.x;
  const float* rows[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) rows[r] = tile.rows[r];
  auto step = [&](int64_t k) __attribute__((always_inline)) {
    Vec tokens[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) tokens[v] = in_register(*x++);
    UNROLL for (int r = 0; r < kRows; ++r) {
      Vec weight = splat(read<float>(rows[r] + k));
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma_in_order(weight, tokens[v], sums[r][v]);
    }
  };
  const int64_t depth = tile.depth, row_stride = tile.row_stride, prefetch_step = tile.prefetch_step;
  int64_t k = 0;
  ROLLED for (const char* upcoming = tile.upcoming; k + 4 <= depth; k += 4, upcoming += prefetch_step) {
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i < kRows / 2) __builtin_prefetch(upcoming + i * row_stride, 0, 2);
      step(k + i);
    }
  }
  ROLLED for (; k < depth; ++k) step(k);
  UNROLL for (int r = 0; r < kRows; ++r) UNROLL for (int v = 0; v < Vectors; ++v) {
    float* sum = tile.sums + r * kBulkStride + v * kLanes;
    store(sum, tile.resumes ? load(sum) + sums[r][v] : sums[r][v]);
  }
}

INLINE Vec joined(const Four (&fours)[kQuarters]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return _mm256_set_m128(fours[1], fours[0]);
#else
  return read<Vec>(fours);
#endif
}

// Element k of the i-th row becomes lane i of the k-th vector, `stride` floats apart. It rounds `count` up to four.
INLINE void transpose(float* to, int64_t stride, const char* const (&rows)[kLanes], int64_t count) {
  for (int64_t k = 0; k < count; k += 4) {
    auto quarters = [&](int r) {
      Four fours[kQuarters];
      UNROLL for (int i = 0; i < kQuarters; ++i) fours[i] = read<Four>(rows[4 * i + r] + k * sizeof(float));
      return joined(fours);
    };
    Vec a = quarters(0), b = quarters(1), c = quarters(2), d = quarters(3);
    Vec low[] = {pick<0, 4, 1, 5>(a, b), pick<0, 4, 1, 5>(c, d)},
        high[] = {pick<2, 6, 3, 7>(a, b), pick<2, 6, 3, 7>(c, d)};
    store(to + k * stride, pick<0, 1, 4, 5>(low[0], low[1]));
    store(to + (k + 1) * stride, pick<2, 3, 6, 7>(low[0], low[1]));
    store(to + (k + 2) * stride, pick<0, 1, 4, 5>(high[0], high[1]));
    store(to + (k + 3) * stride, pick<2, 3, 6, 7>(high[0], high[1]));
  }
}

// Visits each slab as its first input and its number of inputs.
template <class Visit>
INLINE void each_slab(int64_t depth, Visit visit) {
  const int64_t slab = round_up(ceil_div(depth, ceil_div(depth, kMaxSlab)), kLanes);
  for (int64_t first = 0; first < depth; first += slab) visit(first, std::min(slab, depth - first));
}

// Points the tile at one slab of some rows, or at a float32 copy of them. Rows past the piece's end repeat its last.
void aim(Tile& tile, const Piece& piece, int64_t row, int64_t first) {
  const Tensor& matrix = piece.weight.matrix;
  float* copy = piece.worker[piece.plan.panel];
  for (int r = 0; r < kRows; ++r, copy += kMaxSlab + kLanes) {
    Strided weights = row_of(matrix, std::min(row + r, piece.end - 1), first);
    if (matrix.dtype != Dtype::f32) load_row(copy, weights, tile.depth);
    tile.rows[r] = matrix.dtype == Dtype::f32 ? reinterpret_cast<const float*>(weights.data) : copy;
  }
}

}  // namespace

// Lays the tokens out [slab][panel][input][token]. The last panel may have one vector, filled up with its last token.
void pack_for_bulk(const Piece& piece) {
  const int64_t padded = round_up(piece.count, kLanes);
  float *packed = piece.worker[piece.plan.tokens], *copy = piece.worker[piece.plan.panel];
  for (int64_t token = 0; token < piece.count; token += kLanes) {
    const int64_t panel = token / kPanelTokens * kPanelTokens, width = std::min(kPanelTokens, padded - panel);
    each_slab(piece.plan.depth(), [&](int64_t first, int64_t depth) {
      const int64_t room = round_up(depth, kLanes);
      const char* rows[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        Strided row = piece.input(std::min(token + i, piece.count - 1), first);
        const bool is_in_place = row.dtype == Dtype::f32 && row.step == sizeof(float) && depth == room;
        if (!is_in_place) load_row(copy + i * room, row, depth);
        rows[i] = is_in_place ? row.data : reinterpret_cast<char*>(copy + i * room);
      }
      transpose(packed + first * padded + panel * room + token - panel, width, rows, depth);
    });
  }
}

void multiply_in_bulk(const Piece& piece) {
  const Tensor& matrix = piece.weight.matrix;
  const int64_t padded = round_up(piece.count, kLanes), panels = ceil_div(padded, kPanelTokens);
  const float* packed = piece.worker[piece.plan.tokens];
  float *carry = reinterpret_cast<float*>(piece.worker[piece.plan.carry]), *sums = piece.worker[piece.plan.sums];
  for (int64_t strip = piece.begin; strip < piece.end; strip += kBulkColumns) {
    const int64_t end = std::min(strip + kBulkColumns, piece.end);
    each_slab(piece.plan.depth(), [&](int64_t first, int64_t depth) {
      const bool is_last = first + depth == piece.plan.depth();
      const char* after = is_last ? matrix.at(end) : matrix.at(strip, first + depth);
      Tile tile{};
      tile.depth = depth;
      tile.resumes = first > 0;
      tile.row_stride = matrix.stride[0];
      tile.prefetch_step = ceil_div(4 * size_of(matrix.dtype), std::max<int64_t>(panels / 2, 1));
      for (int64_t part = strip; part < end; part += kBulkPart) {
        const int64_t width = std::min(kBulkPart, end - part);
        float* const part_sums = carry + (first == 0 && is_last ? 0 : part - strip) * kBulkStride;
        for (int64_t row = part; row < part + width; row += kRows) {
          aim(tile, piece, row, first);
          const char* next = row + kRows < end ? matrix.at(row + kRows, first) : after;
          for (int64_t token = 0; token < padded; token += kPanelTokens) {
            for (int64_t t = token + (row - part) / kRows * 2, last = std::min(t + 2, piece.count); is_last && t < last;
                 ++t)
              piece.prefetch_output(t, part, width);
            const int64_t panel = token / kPanelTokens;
            tile.upcoming =
                next + panel % 2 * (kRows / 2) * tile.row_stride + panel / 2 * tile.prefetch_step * (depth / 4);
            tile.x = reinterpret_cast<const Vec*>(packed + first * padded + token * round_up(depth, kLanes));
            tile.sums = part_sums + (row - part) * kBulkStride + token;
            if (padded - token >= kPanelTokens) multiply_tile<kVectors>(tile);
            else multiply_tile<1>(tile);
          }
        }
        if (!is_last) continue;
        for (int64_t column = 0; column < width; column += kLanes) {
          const char* rows[kLanes];
          for (int i = 0; i < kLanes; ++i)
            rows[i] = reinterpret_cast<char*>(part_sums + std::min(column + i, width - 1) * kBulkStride);
          transpose(sums + column, kBulkPart, rows, piece.count);
        }
        piece.finish(sums, kBulkPart, part, width);
      }
    });
  }
}

}  // namespace gs
