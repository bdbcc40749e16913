// A vector's lanes are outputs, so nothing is summed across lanes. A group's products are summed as integers, and the
// groups in order as floats.
#include "bytes.h"
#include "piece.h"

namespace gs {
namespace {

constexpr int kGroup = 32, kTile = 16, kVectors = 2, kTokens = kRegisters == 32 ? 6 : 4;
constexpr int64_t kStrip = kQuantisedUnit, kFetchLead = 2048;

// 32 inputs of one token.
struct Rounded {
  int32_t quads[kGroup / 4];
  float step;
  int32_t correction;  // for the codes' offset
};

struct Columns {
  const char *codes[kVectors], *scales[kVectors];
  int64_t groups;
  const Rounded* x;  // [group][token]
  float* sums;       // [token][kStrip]
};

template <int Width, bool Quads, int Tokens>
void multiply_tile(const Columns& c) {
  Vec totals[Tokens][kVectors] = {};
  const Rounded* x = c.x;
  for (int64_t group = 0; group < c.groups; ++group, x += Tokens) {
    Ints sums[Tokens][kVectors], parts[Tokens][kVectors];
    auto each = [&](auto visit) __attribute__((always_inline)) {
      UNROLL for (int t = 0; t < Tokens; ++t) UNROLL for (int v = 0; v < kVectors; ++v) visit(t, v);
    };
    // The low or the high halves of each row of codes, or all of their bits, by the quads from `first` on.
    auto pass = [&](int shift, uint32_t mask, int first) __attribute__((always_inline)) {
      UNROLL for (int row = 0; row < Width; ++row) {
        Bits codes[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const char* address = c.codes[v] + (group * Width + row) * 64;
          if (shift == 0 && (v == 0 || kLanes == kTile)) __builtin_prefetch(address + kFetchLead);
          codes[v] = (Bits)in_register((Vec)(read<Bits>(address) >> shift & mask));
        }
        UNROLL for (int t = 0; t < Tokens; ++t) {
          Ints quad = (Ints)in_register((Vec)(Ints{} + x[t].quads[first + row]));
          UNROLL for (int v = 0; v < kVectors; ++v) {
            if constexpr (Quads) parts[t][v] = quad_dot(parts[t][v], codes[v], quad);
            else parts[t][v] = nibble_dot(parts[t][v], codes[v], quad);
          }
        }
      }
      asm volatile("" ::: "memory");  // or the next pass would keep this one's loads, and spill
    };
    constexpr uint32_t kNibbles = 0x0f0f0f0f;
    each([&](int t, int v) { parts[t][v] = Ints{} + (Quads ? x[t].correction : 0); });
    pass(0, Quads && Width == 8 ? ~0u : kNibbles, 0);
    if constexpr (!Quads && Width == 8)
      each([&](int t, int v) { sums[t][v] = join_halves(std::exchange(parts[t][v], Ints{}), 1) + x[t].correction; });
    if constexpr (!Quads || Width == 4) pass(4, kNibbles, Width == 4 ? 4 : 0);
    each([&](int t, int v) {
      if constexpr (Quads) sums[t][v] = parts[t][v];
      else if constexpr (Width == 8) sums[t][v] += join_halves(parts[t][v], 16);
      else sums[t][v] = join_halves(parts[t][v], 1) + x[t].correction;
    });
    UNROLL for (int v = 0; v < kVectors; ++v) {
      if (v == 0 || kLanes == kTile) __builtin_prefetch(c.scales[v] + group * kTile * sizeof(F16) + kFetchLead / 4);
      Vec scales = load<F16>(c.scales[v] + group * kTile * sizeof(F16));
      UNROLL for (int t = 0; t < Tokens; ++t) totals[t][v] =
          fma(__builtin_convertvector(sums[t][v], Vec), scales * x[t].step, totals[t][v]);
    }
  }
  for (int t = 0; t < Tokens; ++t)
    for (int v = 0; v < kVectors; ++v) store(c.sums + t * kStrip + v * kLanes, totals[t][v]);
}

template <int Width, bool Quads, int Tokens = kTokens>
INLINE void multiply(const Columns& c, int64_t tokens) {
  if (tokens >= Tokens) multiply_tile<Width, Quads, Tokens>(c);
  else if constexpr (Tokens > 1) multiply<Width, Quads, Tokens - 1>(c, tokens);
}

template <int Width, bool Quads>
void multiply_piece(const Piece& piece) {
  const Tensor &codes = piece.weight.matrix, &scales = piece.weight.scales;
  const Rounded* tokens = reinterpret_cast<Rounded*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  for (int64_t strip = piece.begin; strip < piece.end; strip += kStrip) {
    int64_t width = std::min(kStrip, piece.end - strip);
    for (int64_t column = 0; column < width; column += kVectors * kLanes) {
      Columns c{{}, {}, codes.shape[1], tokens, sums + column};
      for (int v = 0; v < kVectors; ++v) {
        int64_t output = strip + column + v * kLanes, tile = std::min(output / kTile, codes.shape[0] - 1);
        c.codes[v] = codes.at(tile) + output % kTile * 4, c.scales[v] = scales.at(tile, 0, output % kTile);
      }
      for (int64_t token = 0; token < piece.count; token += kTokens) {
        multiply<Width, Quads>(c, piece.count - token);
        c.x += kTokens * c.groups, c.sums += kTokens * kStrip;
      }
    }
    piece.finish(sums, kStrip, strip, width);
  }
}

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
    accept(weights.empty() || weights[0].matrix.shape[2] == codes.shape[2]);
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

void round_tokens(const Piece& piece) {
  int64_t depth = piece.plan.depth(), groups = ceil_div(depth, kGroup),
          offset = 1 << (piece.weight.matrix.shape[2] - 1);
  for (int64_t token = 0; token < piece.count; ++token) {
    int64_t tile = token / kTokens * kTokens, width = std::min<int64_t>(kTokens, piece.count - tile);
    Rounded* to = reinterpret_cast<Rounded*>(piece.worker[piece.plan.tokens]) + tile * groups + token - tile;
    float* row = piece.worker[piece.plan.row_copy];
    std::fill_n(row + (groups - 1) * kGroup, kGroup, 0.0f);
    load_row(row, piece.input(token), depth);
    for (int64_t group = 0; group < groups; ++group, row += kGroup, to += width) {
      Vec sum{};
      to->step = byte_step(row, kGroup);
      for (int i = 0; i < kGroup; i += kLanes) {
        Ints codes = nearest(load(row + i) / to->step);
        write(reinterpret_cast<char*>(to->quads) + i, low_bytes(codes));
        sum += __builtin_convertvector(codes, Vec);
      }
      to->correction = -offset * int32_t(reduce(sum, add));
    }
  }
}

void multiply_quantised(const Piece& piece) {
  bool is_narrow = piece.weight.matrix.shape[2] == 4;
  if (has_quad_dot()) return is_narrow ? multiply_piece<4, true>(piece) : multiply_piece<8, true>(piece);
  if constexpr (kLanes > 4) is_narrow ? multiply_piece<4, kLanes == 4>(piece) : multiply_piece<8, kLanes == 4>(piece);
}

}  // namespace gs
