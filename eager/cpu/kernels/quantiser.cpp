// quantise_tiles. A vector's lanes are outputs, and each sum is in the definition's order, so the bits are its own.
#include <cmath>

#include "piece.h"

namespace gs {
namespace {

constexpr int64_t kColumns = 8 * kGroup;  // of a tile, widened at a time
constexpr double kPeakCodes4[] = {8, 8.4, 8.8, 7.6, 7.2, 6.9};  // these two as in ops/quantiser.py
constexpr double kPeakCodes8[] = {128, 127.25, 126.5, 125.75, 125, 124.25};

// Of term(0) to term(31), by adding the second half to the first until one is left.
template <int First = 0, int Stride = 1, class Term>
INLINE Vec group_sum(const Term& term) {
  if constexpr (Stride == kGroup) return term(First);
  else return group_sum<First, 2 * Stride>(term) + group_sum<First + Stride, 2 * Stride>(term);
}

INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffff); }
INLINE Vec inverse_of(Vec scale) { return 1.0f / (magnitude(scale) > 1e-30f ? scale : splat(1)); }

// The nearest code, less the middle one. NaN gets the lowest.
INLINE Vec signed_code(Vec x, float middle) {
  constexpr float kRounds = 0x1.8p23f;  // floats of this size are whole numbers
  Vec clamped = larger(x, splat(-middle));
  clamped = clamped < middle - 1 ? clamped : splat(middle - 1);
  return clamped + kRounds - kRounds;
}

Vec fitted_scale(const Vec (&x)[kGroup], int bits) {
  const float middle = 1 << (bits - 1);
  Vec rms = group_sum([&](int i) { return x[i] * x[i]; }) * (1.0f / kGroup), lowest = x[0], highest = x[0];
  for (int lane = 0; lane < kLanes; ++lane) rms[lane] = std::sqrt(rms[lane]);
  for (const Vec& each : x) {
    lowest = each < lowest ? each : lowest;
    highest = larger(each, highest);
  }
  const Vec peak = rms != rms ? rms : highest > -lowest ? highest : lowest;
  const Vec unit = 1.0f / larger(magnitude(peak) + rms, splat(1e-30f));
  Vec importance[kGroup], codes[kGroup], best_scale = peak, best_error = splat(kInf);
  for (int i = 0; i < kGroup; ++i) importance[i] = (magnitude(x[i]) + rms) * unit;
  for (double peak_code : bits == 4 ? kPeakCodes4 : kPeakCodes8) {
    Vec inverse = inverse_of(peak * float(-1 / peak_code));
    for (int i = 0; i < kGroup; ++i) codes[i] = signed_code(x[i] * inverse, middle);
    Vec covariance = group_sum([&](int i) { return codes[i] * x[i] * importance[i]; });
    Vec variance = group_sum([&](int i) { return codes[i] * codes[i] * importance[i]; });
    Vec scale = widen(narrow(covariance / larger(variance, splat(1e-30f)), F16{}), F16{});
    Vec error = group_sum([&](int i) {
      Vec difference = codes[i] * scale - x[i];
      return difference * difference * importance[i];
    });
    best_scale = error < best_error ? scale : best_scale;
    best_error = error < best_error ? error : best_error;
  }
  return best_scale;
}

// One group of a vector of outputs. `rows` is their first weight, and `codes` their bytes in the group's first row.
void quantise_group(const float* rows, int bits, char* codes, char* scales) {
  Vec x[kGroup];
  for (int i = 0; i < kGroup; ++i)
    for (int lane = 0; lane < kLanes; ++lane) x[i][lane] = rows[lane * kColumns + i];
  const float middle = 1 << (bits - 1);
  const Vec scale = fitted_scale(x, bits), inverse = inverse_of(scale);
  store<F16>(scales, scale);
  auto quad = [&](int index) {
    Bits bytes{};
    for (int i = 0; i < 4; ++i)
      bytes |= (Bits)__builtin_convertvector(signed_code(x[4 * index + i] * inverse, middle) + middle, Ints) << 8 * i;
    return bytes;
  };
  for (int row = 0; row < bits; ++row) write(codes + 64 * row, bits == 8 ? quad(row) : quad(row) | quad(row + 4) << 4);
}

KERNEL(quantise_tiles) {
  Tensor matrix = call.input(floating, {any, any});
  int64_t outputs = matrix.shape[0], inputs = matrix.shape[1], bits = call.integer();
  accept((bits == 4 || bits == 8) && outputs > 0 && inputs > 0);
  int64_t tiles = ceil_div(outputs, kTile), groups = ceil_div(inputs, kGroup);
  Tensor codes = call.output(Dtype::u8, {tiles, groups, bits, 64});
  Tensor scales = call.output(Dtype::f16, {tiles, groups, kTile});
  auto widened = call.scratch(kTile * kColumns);

  call.launch(outputs * inputs * 8, [=](const Worker& worker) {
    float* rows = worker[widened];
    for (auto [tile, end] = worker.share(tiles); tile < end; ++tile)
      for (int64_t first = 0; first < inputs; first += kColumns) {
        const int64_t width = std::min(kColumns, inputs - first);
        for (int64_t row = 0; row < kTile; ++row) {
          const int64_t loaded = tile * kTile + row < outputs ? width : 0;
          if (loaded) load_row(rows + row * kColumns, row_of(matrix, tile * kTile + row, first), width);
          std::fill(rows + row * kColumns + loaded, rows + (row + 1) * kColumns, 0.0f);
        }
        for (int64_t column = 0; column < width; column += kGroup)
          for (int64_t row = 0, group = (first + column) / kGroup; row < kTile; row += kLanes)
            quantise_group(rows + row * kColumns + column, bits, codes.at(tile, group, 0, 4 * row),
                           scales.at(tile, group, row));
      }
  });
}

}  // namespace
}  // namespace gs
