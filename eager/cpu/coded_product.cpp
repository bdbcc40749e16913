// Tokens times quantised weights. A vector's lanes are outputs, so nothing is summed across lanes. A group's products
// are summed as integers, and the groups in order as floats, so all the ways here give the same bits.
#include "bytes.h"
#include "piece.h"

namespace gs {
namespace {

constexpr int kVectors = 2, kTokens = kRegisters == 32 ? 6 : 4, kManyTokens = 6;
constexpr int64_t kStrip = kQuantisedUnit, kFetchLead = 2048;
constexpr uint32_t kNibbles = 0x0f0f0f0f;

// 32 inputs of one token: four bytes in a word or, if `Wide`, two 16-bit halves: inputs 0 and 2, 1 and 3, 4 and 6...
template <bool Wide = false>
struct Rounded {
  int32_t words[kGroup / (Wide ? 2 : 4)];
  float step;
  int32_t correction;  // for the codes' offset
};

struct Columns {
  const char *codes[kVectors], *scales[kVectors];
  int64_t groups;
  float* sums;  // [token][kStrip]

  INLINE Bits codes_at(int64_t row, int v, bool fetches = true) const {
    if (fetches && (v == 0 || kLanes == kTile)) __builtin_prefetch(codes[v] + row * 64 + kFetchLead);
    return read<Bits>(codes[v] + row * 64);
  }
  INLINE Vec scales_of(int64_t group, int v) const {
    if (v == 0 || kLanes == kTile) __builtin_prefetch(scales[v] + group * kTile * sizeof(F16) + kFetchLead / 4);
    return load<F16>(scales[v] + group * kTile * sizeof(F16));
  }
};

template <class V>
INLINE V held(V x) {
  return (V)in_register((Vec)x);
}

INLINE Ints join_halves(Ints halves, int16_t factor) { return half_products((Shorts)halves, Shorts{} + factor); }

// Goes down all the groups for a few tokens, [group][token], with the codes where they lie. Without `Quads`, codes
// are taken four bits at a time, so that eight products fit each half of a lane.
template <int Width, bool Quads, int Tokens>
void by_columns(const Columns& c, const Rounded<>* x) {
  constexpr bool kWhole = Quads && Width == 8;
  Vec totals[Tokens][kVectors] = {};
  for (int64_t group = 0; group < c.groups; ++group, x += Tokens) {
    Ints sums[Tokens][kVectors], parts[Tokens][kVectors];
    auto each = [&](auto visit) __attribute__((always_inline)) {
      UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < kVectors; ++v) visit(t, v);
    };
    // The low or the high halves of each row of codes, or all of their bits, by the words from `first` on.
    auto pass = [&](int shift, int first) __attribute__((always_inline)) {
      UNROLL for (int row = 0; row < Width; ++row) {
        Bits codes[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          Bits stored = c.codes_at(group * Width + row, v, shift == 0);
          codes[v] = held(kWhole ? stored ^ (kSignedCodes ? 0x80808080 : 0) : stored >> shift & kNibbles);
        }
        UNROLL for (int t = 0; t < Tokens; ++t) {
          Ints quad = held(Ints{} + x[t].words[first + row]);
          UNROLL for (int v = 0; v < kVectors; ++v) {
            if constexpr (Quads) parts[t][v] = quad_dot(parts[t][v], codes[v], quad);
            else parts[t][v] = held((Ints)((Shorts)parts[t][v] + byte_products(codes[v], quad)));
          }
        }
      }
      asm volatile("" ::: "memory");  // or the next pass would keep this one's loads, and spill
    };
    each([&](int t, int v) { parts[t][v] = Ints{} + (Quads && !(kWhole && kSignedCodes) ? x[t].correction : 0); });
    pass(0, 0);
    if constexpr (!Quads && Width == 8)
      each([&](int t, int v) { sums[t][v] = join_halves(std::exchange(parts[t][v], Ints{}), 1) + x[t].correction; });
    if constexpr (!kWhole) pass(4, Width == 4 ? 4 : 0);
    each([&](int t, int v) {
      if constexpr (Quads) sums[t][v] = parts[t][v];
      else if constexpr (Width == 8) sums[t][v] += join_halves(parts[t][v], 16);
      else sums[t][v] = join_halves(parts[t][v], 1) + x[t].correction;
    });
    UNROLL for (int v = 0; v < kVectors; ++v) {
      Vec scales = c.scales_of(group, v);
      UNROLL for (int t = 0; t < Tokens; ++t) totals[t][v] =
          fma(__builtin_convertvector(sums[t][v], Vec), scales * x[t].step, totals[t][v]);
    }
  }
  for (int t = 0; t < Tokens; ++t)
    for (int v = 0; v < kVectors; ++v) store(c.sums + t * kStrip + v * kLanes, totals[t][v]);
}

template <int Width, bool Quads, int Tokens = kTokens>
INLINE void by_columns(Columns c, const Rounded<>* x, int64_t tokens) {
  for (; tokens >= Tokens; tokens -= Tokens, x += Tokens * c.groups, c.sums += Tokens * kStrip)
    by_columns<Width, Quads, Tokens>(c, x);
  if constexpr (Tokens > 1) by_columns<Width, Quads, Tokens - 1>(c, x, tokens);
}

// One group's codes, unpacked: 8-bit ones to signed 16-bit halves, 4-bit ones to bytes.
template <int Width>
struct Unpacked {
  Bits codes[2 * Width][kVectors];
  Vec scales[kVectors];
};

template <int Width, int Tokens = kManyTokens>
INLINE void add_group(const Unpacked<Width>& w, const Rounded<Width == 8>* x, float* totals, int64_t tokens) {
  for (; tokens >= Tokens; tokens -= Tokens, x += Tokens, totals += Tokens * kStrip) {
    Ints sums[Tokens][kVectors];
    UNROLL for (int row = 0; row < 2 * Width; ++row) {
      Bits codes[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = held(w.codes[row][v]);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        Ints word = held(Ints{} + x[t].words[row]);
        // Two products and then their two sums: Zen 3 spreads this order best over its pipes.
        Ints more[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) more[v] =
            in_order(Width == 8 ? half_products((Shorts)codes[v], (Shorts)word) : (Ints)byte_products(codes[v], word));
        UNROLL for (int v = 0; v < kVectors; ++v) {
          if (row > 0) more[v] = Width == 8 ? sums[t][v] + more[v] : (Ints)((Shorts)sums[t][v] + (Shorts)more[v]);
          sums[t][v] = in_order(more[v]);
        }
      }
    }
    UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < kVectors; ++v) {
      Ints sum = Width == 8 ? sums[t][v] : join_halves(sums[t][v], 1) + x[t].correction;
      float* total = totals + t * kStrip + v * kLanes;
      store(total, fma(__builtin_convertvector(sum, Vec), w.scales[v] * x[t].step, load(total)));
    }
    asm volatile("" : : "r"(&w) : "memory");  // the codes are to be read from memory, not kept in registers
  }
  if constexpr (Tokens > 1) add_group<Width, Tokens - 1>(w, x, totals, tokens);
}

// For many tokens, [group][token], where unpacking is a large part of the work: each group is unpacked once for all.
template <int Width>
void by_groups(const Columns& c, const Rounded<Width == 8>* x, int64_t tokens) {
  for (int64_t t = 0; t < tokens; ++t) std::fill_n(c.sums + t * kStrip, kVectors * kLanes, 0.0f);
  Unpacked<Width> w;
  for (int64_t group = 0; group < c.groups; ++group, x += tokens) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      w.scales[v] = c.scales_of(group, v);
      UNROLL for (int row = 0; row < Width; ++row) {
        Bits stored = c.codes_at(group * Width + row, v);
        if constexpr (Width == 4) w.codes[row][v] = stored & kNibbles, w.codes[4 + row][v] = stored >> 4 & kNibbles;
        else
          UNROLL for (int odd = 0; odd < 2; ++odd) w.codes[2 * row + odd][v] =
              (Bits)((Shorts)(stored >> 8 * odd & 0x00ff00ff) - 128);
      }
    }
    asm volatile("" : : "r"(&w) : "memory");
    add_group<Width>(w, x, c.sums, tokens);
  }
}

bool goes_by_groups(const Piece& piece) { return !has_quad_dot() && piece.count > 2 * kTokens; }

template <class Multiply>
void each_run_of_columns(const Piece& piece, Multiply multiply) {
  const Tensor &codes = piece.weight.matrix, &scales = piece.weight.scales;
  float* sums = piece.worker[piece.plan.sums];
  for (int64_t strip = piece.begin; strip < piece.end; strip += kStrip) {
    int64_t width = std::min(kStrip, piece.end - strip);
    for (int64_t column = 0; column < width; column += kVectors * kLanes) {
      Columns c{{}, {}, codes.shape[1], sums + column};
      for (int v = 0; v < kVectors; ++v) {
        int64_t output = strip + column + v * kLanes, tile = std::min(output / kTile, codes.shape[0] - 1);
        c.codes[v] = codes.at(tile) + output % kTile * 4, c.scales[v] = scales.at(tile, 0, output % kTile);
      }
      multiply(c);
    }
    piece.finish(sums, kStrip, strip, width);
  }
}

template <int Width>
void multiply_piece(const Piece& piece) {
  const void* x = piece.worker[piece.plan.tokens];
  each_run_of_columns(piece, [&](const Columns& c) {
    if (has_quad_dot()) return by_columns<Width, true>(c, static_cast<const Rounded<>*>(x), piece.count);
    if constexpr (kLanes > 4) {
      if (goes_by_groups(piece)) by_groups<Width>(c, static_cast<const Rounded<Width == 8>*>(x), piece.count);
      else by_columns<Width, false>(c, static_cast<const Rounded<>*>(x), piece.count);
    }
  });
}

// The tokens of each tile of `together` lie [group][token].
template <bool Wide>
void round_tiles(const Piece& piece, int64_t together) {
  int64_t depth = piece.plan.depth(), groups = ceil_div(depth, kGroup), middle = 1 << (piece.weight.bits() - 1);
  for (int64_t token = 0; token < piece.count; ++token) {
    int64_t tile = token / together * together, width = std::min(together, piece.count - tile);
    auto* to = reinterpret_cast<Rounded<Wide>*>(piece.worker[piece.plan.tokens]) + tile * groups + token - tile;
    float* row = piece.worker[piece.plan.row_copy];
    std::fill_n(row + (groups - 1) * kGroup, kGroup, 0.0f);
    load_row(row, piece.input(token), depth);
    for (int64_t group = 0; group < groups; ++group) to[group * width].step = byte_step(row + group * kGroup, kGroup);
    for (int64_t group = 0; group < groups; ++group, row += kGroup, to += width) {
      Vec sum{};
      for (int i = 0; i < kGroup; i += kLanes) {
        Ints codes = nearest(load(row + i) / to->step);
        if constexpr (Wide) write(to->words + i / 2, crossed_halves(codes));
        else write(to->words + i / 4, low_bytes(codes)), sum += __builtin_convertvector(codes, Vec);
      }
      if constexpr (!Wide) to->correction = -middle * int32_t(reduce(sum, add));
    }
  }
}

}  // namespace

void round_tokens(const Piece& piece) {
  if (!goes_by_groups(piece)) round_tiles<false>(piece, kTokens);
  else (piece.weight.bits() == 8 ? round_tiles<true> : round_tiles<false>)(piece, piece.count);
}

void multiply_quantised(const Piece& piece) {
  piece.weight.bits() == 4 ? multiply_piece<4>(piece) : multiply_piece<8>(piece);
}

}  // namespace gs
