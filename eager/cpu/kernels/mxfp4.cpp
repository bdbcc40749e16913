// Matmuls with MXFP4 weights, which are decoded in registers. A group's bytes give its even inputs and its odd ones,
// so the tokens are laid out in that way too.
#include "piece.h"
#include "simd/lanes.h"

namespace gs {
namespace {

constexpr int kRows = 4, kMaxTokens = kRegisters == 32 ? 6 : 2, kGroupBytes = kGroup / 2;
constexpr int64_t kStrip = 32;  // columns that are finished together
alignas(64) constexpr float kLevels[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// The weights in the low and in the high halves of kLanes bytes.
INLINE std::pair<Vec, Vec> decode(const char* bytes, uint8_t exponent) {
  float scale = std::bit_cast<float>(uint32_t(exponent) << 23);
#if defined(__AVX512F__)
  Bits codes = (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, read<__m128i>(bytes));
  auto level = [table = load(kLevels) * scale](Bits code) {
    return (Vec)_mm512_maskz_permutexvar_ps(0xffff, (__m512i)code, table);
  };
#elif defined(__AVX2__)
  Bits codes = (Bits)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(bytes)));
  // The code is shifted onto the sign and three bits more, so each entry has had those three flipped beforehand.
  auto level = [table = (Vec)((Bits)(load(kLevels) * scale) ^ (Bits)lane_index() << 28)](Bits code) {
    return (Vec)((Bits)_mm256_permutevar8x32_ps(table, (__m256i)code) ^ code << 28);
  };
#else
  Bits codes = (Bits) __builtin_convertvector(read<Bytes>(bytes), Ints);
  auto level = [scale](Bits code) {
    return Vec{kLevels[code[0] & 15], kLevels[code[1] & 15], kLevels[code[2] & 15], kLevels[code[3] & 15]} * scale;
  };
#endif
  return {level(codes), level(codes >> 4)};
}

// Rows [row, row + kRows) of the weight, or up to its last, times Tokens tokens.
template <int Tokens>
void tile(const Weight& weight, int64_t row, const float* x, int64_t depth, float* out) {
  Vec sums[Tokens][kRows] = {};
  const char *bytes[kRows], *exponents[kRows];
  for (int r = 0; r < kRows; ++r) {
    int64_t clamped = std::min(row + r, weight.outputs - 1);
    bytes[r] = weight.matrix.at(clamped);
    exponents[r] = weight.scales.at(clamped);
  }
  const char* upcoming = bytes[0] + kRows * depth / 2;
  for (int64_t at = 0; at < depth / 2; at += kLanes) {
    __builtin_prefetch(upcoming + kRows * at);
    UNROLL for (int r = 0; r < kRows; ++r) {
      auto [even, odd] = decode(bytes[r] + at, exponents[r][uint64_t(at) / kGroupBytes]);
      UNROLL for (int t = 0; t < Tokens; ++t) {
        const float* pair = x + t * (depth + kLanes) + 2 * at;
        sums[t][r] = fma(odd, load(pair + kLanes), fma(even, load(pair), sums[t][r]));
      }
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t)
      write(out + t * kStrip, sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]));
}

template <int Tokens = kMaxTokens>
void tile_of(int64_t tokens, const Weight& weight, int64_t row, const float* x, int64_t depth, float* out) {
  if constexpr (Tokens > 1)
    if (tokens < Tokens) return tile_of<Tokens - 1>(tokens, weight, row, x, depth, out);
  tile<Tokens>(weight, row, x, depth, out);
}

KERNEL(mxfp4_routed_linear) {
  Tensor x = call.input(floating, {any, any, any});
  accept(x.shape[2] % kGroup == 0);
  Tensor blocks = call.input(Dtype::u8, {any, any, x.shape[2] / kGroup, kGroupBytes});
  int64_t stacked = blocks.shape[0], outputs = blocks.shape[1];
  Tensor exponents = call.input(Dtype::u8, {stacked, outputs, blocks.shape[2]});
  Tensor bias = call.input(x.dtype, {stacked, outputs}), experts = call.input(Dtype::i64, {x.shape[0], any});
  accept(stacked * outputs > 0 && blocks.is_contiguous() && exponents.is_contiguous());
  accept(x.shape[1] == 1 || x.shape[1] == experts.shape[1]);
  if (x.shape[1] == 1) x.stride[1] = 0;
  std::vector<Weight> weights;
  for (int64_t i = 0; i < stacked; ++i)
    weights.push_back(
        {.matrix = blocks.entry(i), .bias = bias.entry(i), .outputs = outputs, .scales = exponents.entry(i)});
  Tensor out = call.output(x.dtype, {x.shape[0], experts.shape[1], outputs});
  launch_matmul(call, {.x = x, .out = out, .weights = std::move(weights), .parts = 1, .experts = experts});
}

}  // namespace

void unzip_tokens(const Piece& piece) {
  const int64_t depth = piece.plan.depth();
  for (int64_t token = 0; token < piece.count; ++token) {
    float* x = piece.worker[piece.plan.tokens] + token * (depth + kLanes);
    load_row(x, piece.input(token), depth);
    for (int64_t i = 0; i < depth; i += 2 * kLanes) {
      auto [even, odd] = unzip(load(x + i), load(x + i + kLanes));
      store(x + i, even);
      store(x + i + kLanes, odd);
    }
  }
}

void multiply_mxfp4(const Piece& piece) {
  const int64_t depth = piece.plan.depth();
  float *x = piece.worker[piece.plan.tokens], *sums = piece.worker[piece.plan.sums];
  for (int64_t strip = piece.begin; strip < piece.end; strip += kStrip) {
    int64_t width = std::min(kStrip, piece.end - strip);
    for (int64_t token = 0; token < piece.count; token += kMaxTokens)
      for (int64_t row = 0; row < width; row += kRows)
        tile_of(piece.count - token, piece.weight, strip + row, x + token * (depth + kLanes), depth,
                sums + token * kStrip + row);
    piece.finish(sums, kStrip, strip, width);
  }
}

}  // namespace gs
