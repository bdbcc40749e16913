// Where the bits of a quad's codes lie among a group's rows, as `fields_of` in ops/quantised.py gives it.
#pragma once

#include <cstdint>

namespace gs {

constexpr uint32_t kOnes = 0x01010101;

// A field of each byte of one row. It has no bits if the code has no such part.
struct CodeField {
  int row, shift, width, place;

  constexpr uint32_t mask() const { return ((1u << width) - 1) * kOnes; }
};

constexpr CodeField low_field(int bits, int quad) {
  if (bits == 8) return {quad, 0, 8, 0};
  return bits >= 4 ? CodeField{quad % 4, quad / 4 * 4, 4, 0} : CodeField{quad / 4, quad % 4 * 2, 2, 0};
}

constexpr CodeField top_field(int bits, int quad) {
  const int low = low_field(bits, quad).width, width = bits - low;
  return {width ? low + quad * width / 8 : 0, quad * width % 8, width, low};
}

}  // namespace gs
