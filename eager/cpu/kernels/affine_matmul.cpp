// The matmul of quantised weights in the affine form. As in symmetric_matmul.cpp, a vector's lanes are outputs, a
// group's products are summed as integers, and the groups in order as floats. One token unpacks each group into
// registers. More tokens share a panel of unpacked groups.
#include "codes.h"
#include "piece.h"
#include "runtime/tuning.h"
#include "simd/bytes.h"

namespace gs {
namespace {

constexpr int kVectors = 2, kTokens = kRegisters == 32 ? 6 : 4, kQuads = kGroup / 4;
constexpr int64_t kStrip = kQuantisedUnit;  // outputs
constexpr int64_t kSlab = 16;               // groups in a panel, which stays in L1

// As `CodeBits`, this stands for codes of 4 bits that pick levels. Those are then multiplied as codes of 8 bits are.
constexpr int kLevels = 0;
constexpr int stored_bits(int bits) { return bits == kLevels ? 4 : bits; }
constexpr int multiplied_bits(int bits) { return bits == kLevels ? 8 : bits; }
constexpr bool is_halved(int bits) { return bits == 2 || bits == 3 || bits == 6; }
constexpr int factors_in(int bits) { return bits == kLevels ? 1 : bits == 2 ? 4 : 2; }

// 32 inputs of one token.
struct TokenGroup {
  int32_t quads[kQuads];
  float step;
  float total;             // minus the sum of the quantised inputs, which multiplies the group's offset
  float halves[2];         // the same for each half
  int32_t corrections[2];  // for each half, minus the sum of its codes, times the middle of the weights' codes
};

// One group of some outputs.
struct Group {
  Bits codes[kQuads][kVectors];
  Vec factors[4][kVectors];

  INLINE Bits quad(int row, int v) const { return codes[row][v]; }
};

// Goes down the groups of some outputs, reading them in place.
template <int CodeBits>
struct Cursor {
  static constexpr int kRows = stored_bits(CodeBits), kScales = std::min(factors_in(CodeBits), 2);

  const char *codes[kVectors], *scales[kVectors], *steps[kVectors];
  int64_t span, left = 0;  // groups in a block, and in this one
  Dtype dtype;
  int cache_level = tuning.quantised_cache_level;
  Vec blocks[2][kVectors] = {}, factors[4][kVectors] = {};  // with 2 bits: both halves' scales, then their offsets
  Bits levels = {};                                         // plus 128

  Cursor(const Weight& w, int64_t first) : span(w.span), dtype(w.scales.dtype) {
    for (int v = 0; v < kVectors; ++v) {
      int64_t output = first + v * kLanes, tile = std::min(output / kTile, w.matrix.shape[0] - 1),
              lane = output % kTile;
      codes[v] = w.matrix.at(tile) + lane * 4;
      scales[v] = w.scales.at(tile, 0, 0, lane);
      steps[v] = w.steps ? w.steps.at(tile, 0, 0, lane) : nullptr;
    }
    for (int i = 0; CodeBits == kLevels && i < kLanes; ++i)
      levels[i] = read<uint32_t>(w.levels.at(i % 4 * 4)) ^ 128 * kOnes;
  }

  INLINE void read_factors() {
    if (left-- == 0) {
      left = span - 1;
      with_type(
          dtype, [&]<class T>(T) __attribute__((always_inline)) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
              __builtin_prefetch(scales[v] + 256);
              UNROLL for (int i = 0; i < kScales; ++i) blocks[i][v] = load<T>(scales[v]),
                                                       scales[v] += kTile * sizeof(T);
            }
          });
    }
    UNROLL for (int v = 0; v < kVectors; ++v) UNROLL for (int i = 0; i < kScales; ++i) factors[i][v] = blocks[i][v];
    if (!steps[0]) return;
    UNROLL for (int v = 0; v < kVectors; ++v) {
      __builtin_prefetch(steps[v] + 512);
      UNROLL for (int i = 0; i < kScales; ++i, steps[v] += kTile) {
        if constexpr (CodeBits == 2) {
          Ints both = whole_bytes(read<Bytes>(steps[v]));
          factors[i][v] = blocks[0][v] * __builtin_convertvector(both & 15, Vec);
          factors[2 + i][v] = blocks[1][v] * __builtin_convertvector(both >> 4 & 15, Vec);
        } else {
          factors[i][v] *= load<int8_t>(steps[v]);
        }
      }
    }
  }

  INLINE Bits quad(int row, int v) const {
    const CodeField low = low_field(kRows, row), top = top_field(kRows, row);
    Bits bits = read<Bits>(codes[v] + low.row * 64) >> low.shift & low.mask();
    if constexpr (CodeBits == kLevels) return look_up(levels, bits);
    if (top.width == 0) return bits;
    const Bits stored = read<Bits>(codes[v] + top.row * 64);
    const int up = top.place - top.shift;
    return bits | ((up >= 0 ? stored << up : stored >> -up) & top.mask() << top.place);
  }

  INLINE void prefetch(int64_t bytes_ahead) const {
    UNROLL for (int v = 0; v < (kLanes == kTile ? kVectors : 1); ++v) UNROLL for (int row = 0; row < kRows; ++row)
        prefetch_into(cache_level, codes[v] + row * 64 + bytes_ahead);
  }
  INLINE void advance() { UNROLL for (int v = 0; v < kVectors; ++v) codes[v] += kRows * 64; }
};

// Adds one group's products. Without `HasQuadDot`, pairs of products are summed in 16 bits for as long as they fit. In
// that case, and where codes are signed, 8-bit codes go in two halves.
template <int CodeBits, bool HasQuadDot, int Tokens, class Source>
INLINE void add_group(const Source& w, const TokenGroup* x, Vec (&totals)[Tokens][kVectors]) {
  constexpr bool kIsWhole = multiplied_bits(CodeBits) == 8, kInHalves = kIsWhole && (!HasQuadDot || kSignedCodes);
  constexpr int kRows = is_halved(CodeBits) ? 4 : 8;
  constexpr int kFitting = HasQuadDot ? kRows : CodeBits == 6 ? 2 : CodeBits == 5 ? 4 : kRows;
  auto each = [&](auto visit) __attribute__((always_inline)) {
    UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < kVectors; ++v) visit(t, v);
  };
  UNROLL for (int half = 0; half < kQuads / kRows; ++half) {
    Ints sums[Tokens][kVectors], pairs[Tokens][kVectors];
    each([&](int t, int v) {
      sums[t][v] = Ints{} + (CodeBits == 3 || CodeBits == 6 ? x[t].corrections[half] : 0), pairs[t][v] = Ints{};
    });
    UNROLL for (int digit = kInHalves; digit >= 0; --digit) {
      UNROLL for (int row = half * kRows; row < (half + 1) * kRows; ++row) {
        Bits codes[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) codes[v] =
            keep_in_register(kInHalves ? w.quad(row, v) >> 4 * digit & 15 * kOnes : w.quad(row, v));
        UNROLL for (int t = 0; t < Tokens; ++t) {
          Ints quad = keep_in_register(Ints{} + x[t].quads[row]);
          UNROLL for (int v = 0; v < kVectors; ++v) {
            if constexpr (HasQuadDot) sums[t][v] = quad_dot(sums[t][v], codes[v], quad);
            else pairs[t][v] = keep_in_register((Ints)((Shorts)pairs[t][v] + byte_products(codes[v], quad)));
          }
        }
        if constexpr (!HasQuadDot)
          if ((row + 1) % kFitting == 0)
            each([&](int t, int v) { sums[t][v] += join_halves(std::exchange(pairs[t][v], Ints{}), 1); });
      }
      if (digit) each([&](int t, int v) { sums[t][v] *= 16; });
    }
    asm volatile("" ::: "memory");  // or the factors would be loaded early, and spill
    each([&](int t, int v) {
      if constexpr (kIsWhole) sums[t][v] += x[t].corrections[0] + x[t].corrections[1];
      totals[t][v] = fma(__builtin_convertvector(sums[t][v], Vec), w.factors[half][v] * x[t].step, totals[t][v]);
      if constexpr (CodeBits == 2) totals[t][v] = fma(w.factors[2 + half][v], splat(x[t].halves[half]), totals[t][v]);
      else if constexpr (!is_halved(CodeBits) && CodeBits != kLevels)
        totals[t][v] = fma(w.factors[1][v], splat(x[t].total), totals[t][v]);
    });
  }
}

// `Streams` runs of outputs, `apart` from each other, so that memory is read as so many streams.
template <int CodeBits, bool HasQuadDot, int Streams>
void for_one_token(const Piece& piece, int64_t first, int64_t apart, float* sums) {
  auto* x = reinterpret_cast<const TokenGroup*>(piece.worker[piece.plan.tokens]);
  const int64_t groups = piece.weight.matrix.shape[1], prefetch_bytes = tuning.quantised_prefetch_bytes;
  auto cursors = [&]<int... I>(std::integer_sequence<int, I...>) {
    return std::array{Cursor<CodeBits>(piece.weight, first + I * apart)...};
  }(std::make_integer_sequence<int, Streams>{});
  Vec totals[Streams][1][kVectors] = {};
  for (int64_t group = 0; group < groups; ++group) UNROLL for (int stream = 0; stream < Streams; ++stream) {
      Cursor<CodeBits>& c = cursors[stream];
      c.prefetch(prefetch_bytes);
      c.read_factors();
      add_group<CodeBits, HasQuadDot>(c, x + group, totals[stream]);
      c.advance();
    }
  for (int stream = 0; stream < Streams; ++stream)
    for (int v = 0; v < kVectors; ++v) store(sums + stream * apart + v * kLanes, totals[stream][0][v]);
}

// A panel, and where it is among a row's groups.
struct Panel {
  Group* groups;
  int64_t first, count, all;
};

// The first tile of tokens prefetches the next panel's codes.
template <int CodeBits, bool HasQuadDot, int Tokens = kTokens>
INLINE void by_tiles(const Panel& p, const TokenGroup* x, float* sums, int64_t tokens, const Cursor<CodeBits>* next) {
  for (; tokens >= Tokens; tokens -= Tokens, x += Tokens * p.all, sums += Tokens * kStrip, next = nullptr) {
    Vec totals[Tokens][kVectors];
    UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < kVectors; ++v) totals[t][v] =
        p.first ? load(sums + t * kStrip + v * kLanes) : Vec{};
    for (int64_t group = 0; group < p.count; ++group) {
      if (next) next->prefetch(group * stored_bits(CodeBits) * 64);
      add_group<CodeBits, HasQuadDot>(p.groups[group], x + (p.first + group) * Tokens, totals);
    }
    UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < kVectors; ++v)
        store(sums + t * kStrip + v * kLanes, totals[t][v]);
  }
  if constexpr (Tokens > 1) by_tiles<CodeBits, HasQuadDot, Tokens - 1>(p, x, sums, tokens, next);
}

template <int CodeBits, bool HasQuadDot>
void by_panels(const Piece& piece, int64_t first, float* sums) {
  auto* x = reinterpret_cast<const TokenGroup*>(piece.worker[piece.plan.tokens]);
  Cursor<CodeBits> c(piece.weight, first);
  Panel p{reinterpret_cast<Group*>(piece.worker[piece.plan.panel]), 0, 0, piece.weight.matrix.shape[1]};
  for (; p.first < p.all; p.first += kSlab) {
    p.count = std::min(kSlab, p.all - p.first);
    for (Group* to = p.groups; to < p.groups + p.count; ++to, c.advance()) {
      c.read_factors();
      UNROLL for (int v = 0; v < kVectors; ++v) {
        UNROLL for (int row = 0; row < kQuads; ++row) to->codes[row][v] = c.quad(row, v);
        UNROLL for (int i = 0; i < factors_in(CodeBits); ++i) to->factors[i][v] = c.factors[i][v];
      }
    }
    Cursor<CodeBits> next = p.first + kSlab < p.all ? c : Cursor<CodeBits>(piece.weight, first + kVectors * kLanes);
    by_tiles<CodeBits, HasQuadDot>(p, x, sums, piece.count, &next);
  }
}

template <int CodeBits, bool HasQuadDot>
void multiply_piece(const Piece& piece) {
  constexpr int64_t kRun = kVectors * kLanes, kMaxColumns = 4096;  // outputs
  float* sums = piece.worker[piece.plan.sums];
  int64_t strip_width = piece.count == 1 ? kMaxColumns : kStrip;
  for (int64_t strip = piece.begin; strip < piece.end; strip += strip_width) {
    int64_t width = std::min(strip_width, piece.end - strip);
    int64_t apart = piece.count == 1 && tuning.quantised_streams > 1 ? width / kStrip / 2 * kStrip : 0;
    for (int64_t at = 0; at < apart; at += kRun)
      for_one_token<CodeBits, HasQuadDot, 2>(piece, strip + at, apart, sums + at);
    for (int64_t at = 2 * apart; at < width; at += kRun)
      if (piece.count == 1) for_one_token<CodeBits, HasQuadDot, 1>(piece, strip + at, 0, sums + at);
      else by_panels<CodeBits, HasQuadDot>(piece, strip + at, sums + at);
    piece.finish(sums, strip_width, strip, width);
  }
}

template <int CodeBits>
void multiply_piece(const Piece& piece) {
  if (has_quad_dot()) multiply_piece<CodeBits, true>(piece);
  else if constexpr (kLanes > 4) multiply_piece<CodeBits, false>(piece);
}

}  // namespace

// Quantises the tokens to 8 bits. Within each tile, they lie [group][token].
void quantise_for_affine(const Piece& piece) {
  static_assert(kSlab * sizeof(Group) <= kPanelBytes);
  int64_t depth = piece.plan.depth(), groups = ceil_div(depth, kGroup);
  const Tensor& order = piece.weight.order;
  const float middle = piece.weight.middle();
  for (int64_t token = 0; token < piece.count; ++token) {
    int64_t tile = token / kTokens * kTokens, width = std::min<int64_t>(kTokens, piece.count - tile);
    auto* to = reinterpret_cast<TokenGroup*>(piece.worker[piece.plan.tokens]) + tile * groups + token - tile;
    float *row = piece.worker[piece.plan.row_copy], *given = order ? row + groups * kGroup : row;
    std::fill_n(row + (groups - 1) * kGroup, kGroup, 0.0f);
    load_row(given, piece.input(token), depth);
    for (int64_t i = 0; order && i < depth; ++i) row[i] = given[checked("order", order.integer(i), 0, depth)];
    for (int64_t group = 0; group < groups; ++group) to[group * width].step = int8_scale(row + group * kGroup, kGroup);
    for (int64_t group = 0; group < groups; ++group, row += kGroup, to += width) {
      Vec sums[2] = {};
      UNROLL for (int i = 0; i < kGroup; i += kLanes) {
        Ints codes = nearest(load(row + i) / to->step);
        write(to->quads + i / 4, low_bytes(codes));
        sums[2 * i / kGroup] += __builtin_convertvector(codes, Vec);
      }
      float first = reduce(sums[0], add), second = reduce(sums[1], add);
      to->corrections[0] = int32_t(-middle * first);
      to->corrections[1] = int32_t(-middle * second);
      to->halves[0] = -first * to->step;
      to->halves[1] = -second * to->step;
      to->total = -(first + second) * to->step;
    }
  }
}

void multiply_affine(const Piece& piece) {
  if (piece.weight.levels) return multiply_piece<kLevels>(piece);
  switch (piece.weight.bits()) {
    case 2:
      return multiply_piece<2>(piece);
    case 3:
      return multiply_piece<3>(piece);
    case 4:
      return multiply_piece<4>(piece);
    case 5:
      return multiply_piece<5>(piece);
    case 6:
      return multiply_piece<6>(piece);
    default:
      return multiply_piece<8>(piece);
  }
}

}  // namespace gs
