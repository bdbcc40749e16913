// The matmul of quantised weights in the symmetric form. A vector's lanes are outputs, so nothing is summed across
// lanes. A group's products are summed as integers, and the groups in order as floats, so all the paths here give the
// same bits. `CodeBits` is 4 or 8, and `HasQuadDot` says whether the CPU has `quad_dot` as one instruction.
#include "piece.h"
#include "runtime/tuning.h"
#include "simd/bytes.h"

namespace gs {
namespace {

constexpr int kVectors = 2, kTokens = kRegisters == 32 ? 6 : 4, kManyTokens = 6;
constexpr int64_t kStrip = kQuantisedUnit;
constexpr uint32_t kNibbles = 0x0f0f0f0f;

// How a token's inputs lie in words. `quads`: four bytes in each. `digits`: the same for their low base-16 digits, from
// -8 to 7, and then for their high ones. `halves`: two of 16 bits, inputs 0 and 2, 1 and 3, 4 and 6...
enum class Form { quads, digits, halves };

// The tokens' form for codes that are read in place, and for unpacked ones.
template <int CodeBits, bool HasQuadDot>
constexpr Form kInPlace = CodeBits == 8 && !HasQuadDot ? Form::digits : Form::quads;
template <int CodeBits>
[[maybe_unused]] constexpr Form kUnpacked = CodeBits == 8 ? Form::halves : Form::quads;

// 32 inputs of one token.
template <Form F>
struct TokenGroup {
  int32_t words[kGroup / (F == Form::quads ? 4 : 2)];
  float step;
  int32_t correction;  // for the codes' offset
};

// kVectors vectors of outputs: their codes and scales, and where their sums go.
struct Columns {
  const char *codes[kVectors], *scales[kVectors];
  int64_t groups;
  float* sums;                   // [token][stride]
  int64_t stride, vector_apart;  // of the sums
  int64_t prefetch_bytes = tuning.quantised_prefetch_bytes;
  int cache_level = tuning.quantised_cache_level;

  INLINE void prefetch(int64_t row) const {
    UNROLL for (int v = 0; v < (kLanes == kTile ? kVectors : 1); ++v)
        prefetch_into(cache_level, codes[v] + row * 64 + prefetch_bytes);
  }
  INLINE Bits codes_at(int64_t row, int v) const { return read<Bits>(codes[v] + row * 64); }
  INLINE Vec scales_of(int64_t group, int v) const {
    if (v == 0 || kLanes == kTile)
      prefetch_into(std::min(cache_level, 1), scales[v] + group * kTile * sizeof(F16) + prefetch_bytes / 4);
    return load<F16>(scales[v] + group * kTile * sizeof(F16));
  }
};

// One group for a few tokens, with the codes read in place. Without `HasQuadDot`, one side of each product has four
// bits, so that sixteen of them fit each half of a lane.
template <int CodeBits, bool HasQuadDot, int Tokens>
INLINE void add_in_place(const Columns& c, int64_t group, const TokenGroup<kInPlace<CodeBits, HasQuadDot>>* x,
                         Vec (&totals)[Tokens][kVectors]) {
  constexpr bool kWhole = HasQuadDot && CodeBits == 8;
  Ints sums[Tokens][kVectors], parts[Tokens][kVectors];
  auto each = [&](auto visit) __attribute__((always_inline)) {
    UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < kVectors; ++v) visit(t, v);
  };
  // Each row of codes, or one half of its bytes, by one half of the words. Two passes share the prefetching.
  auto pass = [&](int half) __attribute__((always_inline)) {
    UNROLL for (int row = 0; row < CodeBits; ++row) {
      Bits codes[kVectors];
      if (kWhole || row % 2 == 0) c.prefetch(group * CodeBits + (kWhole ? row : (half * CodeBits + row) / 2));
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Bits stored = c.codes_at(group * CodeBits + row, v);
        codes[v] =
            keep_in_register(CodeBits == 4 ? stored >> 4 * half & kNibbles : stored ^ (kSignedCodes ? 0x80808080 : 0));
      }
      UNROLL for (int t = 0; t < Tokens; ++t) {
        Ints quad = keep_in_register(Ints{} + x[t].words[half * CodeBits + row]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          if constexpr (HasQuadDot) parts[t][v] = quad_dot(parts[t][v], codes[v], quad);
          else parts[t][v] = keep_in_register((Ints)((Shorts)parts[t][v] + byte_products(codes[v], quad)));
        }
      }
    }
    asm volatile("" ::: "memory");  // or the next pass would keep this one's loads, and spill
  };
  each([&](int t, int v) { parts[t][v] = Ints{} + (HasQuadDot && !(kWhole && kSignedCodes) ? x[t].correction : 0); });
  pass(0);
  if constexpr (!HasQuadDot && CodeBits == 8)
    each([&](int t, int v) { sums[t][v] = join_halves(std::exchange(parts[t][v], Ints{}), 1) + x[t].correction; });
  if constexpr (!kWhole) pass(1);
  each([&](int t, int v) {
    if constexpr (HasQuadDot) sums[t][v] = parts[t][v];
    else if constexpr (CodeBits == 8) sums[t][v] += join_halves(parts[t][v], 16);
    else sums[t][v] = join_halves(parts[t][v], 1) + x[t].correction;
  });
  UNROLL for (int v = 0; v < kVectors; ++v) {
    Vec scales = c.scales_of(group, v);
    UNROLL for (int t = 0; t < Tokens; ++t) totals[t][v] =
        fma(__builtin_convertvector(sums[t][v], Vec), scales * x[t].step, totals[t][v]);
  }
}

// Goes down all the groups for a few tokens, [group][token].
template <int CodeBits, bool HasQuadDot, int Tokens>
void by_columns(const Columns& c, const TokenGroup<kInPlace<CodeBits, HasQuadDot>>* x) {
  Vec totals[Tokens][kVectors] = {};
  for (int64_t group = 0; group < c.groups; ++group, x += Tokens)
    add_in_place<CodeBits, HasQuadDot>(c, group, x, totals);
  for (int t = 0; t < Tokens; ++t)
    for (int v = 0; v < kVectors; ++v) store(c.sums + t * c.stride + v * c.vector_apart, totals[t][v]);
}

// For one token: several runs of columns, `apart` tiles from each other, so that memory is read as so many streams.
template <int CodeBits, bool HasQuadDot, int Streams>
void by_streams(const Columns& first, int64_t apart, const TokenGroup<kInPlace<CodeBits, HasQuadDot>>* x) {
  Vec totals[Streams][1][kVectors] = {};
  const int64_t groups = first.groups;
  for (int64_t group = 0; group < groups; ++group)
    ROLLED for (int stream = 0; stream < Streams; ++stream)
        add_in_place<CodeBits, HasQuadDot>(first, group + stream * apart * groups, x + group, totals[stream]);
  for (int stream = 0; stream < Streams; ++stream)
    for (int v = 0; v < kVectors; ++v)
      store(first.sums + stream * apart * kTile + v * first.vector_apart, totals[stream][0][v]);
}

template <int CodeBits, bool HasQuadDot, int Tokens = kTokens>
INLINE void by_columns(Columns c, const TokenGroup<kInPlace<CodeBits, HasQuadDot>>* x, int64_t tokens) {
  for (; tokens >= Tokens; tokens -= Tokens, x += Tokens * c.groups, c.sums += Tokens * c.stride)
    by_columns<CodeBits, HasQuadDot, Tokens>(c, x);
  if constexpr (Tokens > 1) by_columns<CodeBits, HasQuadDot, Tokens - 1>(c, x, tokens);
}

// One group's codes, unpacked: 8-bit ones to signed 16-bit halves, 4-bit ones to bytes.
template <int CodeBits>
struct Unpacked {
  Bits codes[2 * CodeBits][kVectors];
  Vec scales[kVectors];
};

template <int CodeBits, int Tokens = kManyTokens>
INLINE void add_group(const Unpacked<CodeBits>& w, const TokenGroup<kUnpacked<CodeBits>>* x, float* totals,
                      int64_t tokens) {
  for (; tokens >= Tokens; tokens -= Tokens, x += Tokens, totals += Tokens * kStrip) {
    Ints sums[Tokens][kVectors];
    UNROLL for (int row = 0; row < 2 * CodeBits; ++row) {
      Bits codes[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = keep_in_register(w.codes[row][v]);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        Ints word = keep_in_register(Ints{} + x[t].words[row]);
        // Two products and then their two sums: Zen 3 spreads this order best over its pipes.
        Ints more[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) more[v] = in_order(
            CodeBits == 8 ? half_products((Shorts)codes[v], (Shorts)word) : (Ints)byte_products(codes[v], word));
        UNROLL for (int v = 0; v < kVectors; ++v) {
          if (row > 0) more[v] = CodeBits == 8 ? sums[t][v] + more[v] : (Ints)((Shorts)sums[t][v] + (Shorts)more[v]);
          sums[t][v] = in_order(more[v]);
        }
      }
    }
    UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < kVectors; ++v) {
      Ints sum = CodeBits == 8 ? sums[t][v] : join_halves(sums[t][v], 1) + x[t].correction;
      float* total = totals + t * kStrip + v * kLanes;
      store(total, fma(__builtin_convertvector(sum, Vec), w.scales[v] * x[t].step, load(total)));
    }
    asm volatile("" : : "r"(&w) : "memory");  // the codes are to be read from memory, not kept in registers
  }
  if constexpr (Tokens > 1) add_group<CodeBits, Tokens - 1>(w, x, totals, tokens);
}

// For many tokens, [group][token], where unpacking is a large part of the work: each group is unpacked once for all.
template <int CodeBits>
void by_groups(const Columns& c, const TokenGroup<kUnpacked<CodeBits>>* x, int64_t tokens) {
  for (int64_t t = 0; t < tokens; ++t) std::fill_n(c.sums + t * kStrip, kVectors * kLanes, 0.0f);
  Unpacked<CodeBits> w;
  for (int64_t group = 0; group < c.groups; ++group, x += tokens) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      w.scales[v] = c.scales_of(group, v);
      UNROLL for (int row = 0; row < CodeBits; ++row) {
        if (v == 0) c.prefetch(group * CodeBits + row);
        Bits stored = c.codes_at(group * CodeBits + row, v);
        if constexpr (CodeBits == 4) w.codes[row][v] = stored & kNibbles, w.codes[4 + row][v] = stored >> 4 & kNibbles;
        else
          UNROLL for (int odd = 0; odd < 2; ++odd) w.codes[2 * row + odd][v] =
              (Bits)((Shorts)(stored >> 8 * odd & 0x00ff00ff) - 128);
      }
    }
    asm volatile("" : : "r"(&w) : "memory");
    add_group<CodeBits>(w, x, c.sums, tokens);
  }
}

bool goes_by_groups(const Piece& piece) { return !has_quad_dot() && piece.count > 2 * kTokens; }

Columns columns_from(const Piece& piece, int64_t first, float* sums, int64_t stride, int64_t vector_apart = kLanes) {
  const Tensor &codes = piece.weight.matrix, &scales = piece.weight.scales;
  Columns c{{}, {}, codes.shape[1], sums, stride, vector_apart};
  for (int v = 0; v < kVectors; ++v) {
    int64_t output = first + v * vector_apart, tile = std::min(output / kTile, codes.shape[0] - 1);
    c.codes[v] = codes.at(tile) + output % kTile * 4;
    c.scales[v] = scales.at(tile, 0, output % kTile);
  }
  return c;
}

// Memory is the limit here, so each stream is one long run. Where a vector is a whole tile, each vector is a stream.
template <int CodeBits, bool HasQuadDot>
void for_few_tokens(const Piece& piece) {
  constexpr int64_t kRun = std::max(kVectors * kLanes, kTile);  // columns
  constexpr bool kIsWide = kLanes == kTile;
  const int64_t stride = kSumsBytes / 4 / piece.count / kRun * kRun;
  const int streams = piece.count > 1 ? 1 : tuning.quantised_streams / (kIsWide ? kVectors : 1);
  auto* x = reinterpret_cast<const TokenGroup<kInPlace<CodeBits, HasQuadDot>>*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  for (int64_t strip = piece.begin; strip < piece.end; strip += stride) {
    int64_t width = std::min(stride, piece.end - strip), done = 0;
    auto in_streams = [&]<int Streams>() {
      const int64_t each = (Streams == 1 ? ceil_div(width - done, kRun) : (width - done) / kRun / Streams) * kRun;
      if (Streams > std::max(streams, 1)) return;
      const int64_t apart = kIsWide ? each / kVectors : kLanes;
      for (int64_t at = done; at < done + (kIsWide ? apart : each); at += kIsWide ? kLanes : kVectors * kLanes) {
        Columns c = columns_from(piece, strip + at, sums + at, stride, apart);
        if constexpr (Streams > 1) by_streams<CodeBits, HasQuadDot, Streams>(c, each / kTile, x);
        else by_columns<CodeBits, HasQuadDot>(c, x, piece.count);
      }
      done += Streams * each;
    };
    in_streams.template operator()<4>(), in_streams.template operator()<2>(), in_streams.template operator()<1>();
    piece.finish(sums, stride, strip, width);
  }
}

template <int CodeBits, bool HasQuadDot>
void multiply_piece(const Piece& piece) {
  if (piece.count <= kTokens) return for_few_tokens<CodeBits, HasQuadDot>(piece);
  const void* x = piece.worker[piece.plan.tokens];
  float* sums = piece.worker[piece.plan.sums];
  for (int64_t strip = piece.begin; strip < piece.end; strip += kStrip) {
    int64_t width = std::min(kStrip, piece.end - strip);
    for (int64_t column = 0; column < width; column += kVectors * kLanes) {
      Columns c = columns_from(piece, strip + column, sums + column, kStrip);
      if (kLanes == kTile)  // the next pair of tiles
        c.prefetch_bytes = kVectors * piece.weight.matrix.stride[0], c.cache_level = 2;
      if (!goes_by_groups(piece))
        by_columns<CodeBits, HasQuadDot>(c, static_cast<const TokenGroup<kInPlace<CodeBits, HasQuadDot>>*>(x),
                                         piece.count);
      else if constexpr (!HasQuadDot)
        by_groups<CodeBits>(c, static_cast<const TokenGroup<kUnpacked<CodeBits>>*>(x), piece.count);
    }
    piece.finish(sums, kStrip, strip, width);
  }
}

template <int CodeBits>
void multiply_piece(const Piece& piece) {
  if (has_quad_dot()) multiply_piece<CodeBits, true>(piece);
  else if constexpr (kLanes > 4) multiply_piece<CodeBits, false>(piece);
}

// Quantises the tokens to 8 bits. Within each tile of `tile_tokens` tokens, they lie [group][token].
template <Form F>
void quantise_tiles(const Piece& piece, int64_t tile_tokens) {
  int64_t depth = piece.plan.depth(), groups = ceil_div(depth, kGroup), middle = 1 << (piece.weight.bits() - 1);
  for (int64_t token = 0; token < piece.count; ++token) {
    int64_t tile = token / tile_tokens * tile_tokens, width = std::min(tile_tokens, piece.count - tile);
    auto* to = reinterpret_cast<TokenGroup<F>*>(piece.worker[piece.plan.tokens]) + tile * groups + token - tile;
    float* row = piece.worker[piece.plan.row_copy];
    std::fill_n(row + (groups - 1) * kGroup, kGroup, 0.0f);
    load_row(row, piece.input(token), depth);
    for (int64_t group = 0; group < groups; ++group) to[group * width].step = int8_scale(row + group * kGroup, kGroup);
    for (int64_t group = 0; group < groups; ++group, row += kGroup, to += width) {
      Vec sum{};
      for (int i = 0; i < kGroup; i += kLanes) {
        Ints codes = nearest(load(row + i) / to->step);
        Ints low = F == Form::digits ? ((codes + 8) & 15) - 8 : codes;
        if constexpr (F == Form::halves) write(to->words + i / 2, crossed_halves(codes));
        else write(to->words + i / 4, low_bytes(low)), sum += __builtin_convertvector(codes, Vec);
        if constexpr (F == Form::digits) write(to->words + (kGroup + i) / 4, low_bytes((codes - low) >> 4));
      }
      if constexpr (F != Form::halves) to->correction = -middle * int32_t(reduce(sum, add));
    }
  }
}

}  // namespace

void quantise_for_symmetric(const Piece& piece) {
  if (piece.weight.bits() == 4 || has_quad_dot())
    quantise_tiles<Form::quads>(piece, goes_by_groups(piece) ? piece.count : kTokens);
  else if (goes_by_groups(piece)) quantise_tiles<Form::halves>(piece, piece.count);
  else quantise_tiles<Form::digits>(piece, kTokens);
}

void multiply_symmetric(const Piece& piece) {
  if (piece.weight.bits() == 4) multiply_piece<4>(piece);
  else multiply_piece<8>(piece);
}

}  // namespace gs
