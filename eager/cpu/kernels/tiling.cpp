// A checkpoint's codes, put into tiles. Four codes are handled as one word.
#include "codes.h"
#include "piece.h"

namespace gs {
namespace {

// Spreads four 4-bit codes over the four bytes of a word.
INLINE uint32_t spread(uint32_t pairs) {
  pairs = (pairs | pairs << 8) & 0x00ff00ff;
  return (pairs | pairs << 4) & 15 * kOnes;
}

template <int CodeBits, bool InPairs>
void fill_tile(char* to, const Tensor& rows, int64_t first, int64_t groups) {
  int64_t count = std::min<int64_t>(kTile, rows.shape[0] - first);
  for (int64_t group = 0; group < groups; ++group, to += CodeBits * 64) {
    uint32_t quads[8][kTile] = {}, words[CodeBits][kTile] = {};
    for (int64_t output = 0; output < count; ++output) {
      const char* from = rows.data + (first + output) * rows.shape[1] + group * (InPairs ? kGroup / 2 : kGroup);
      UNROLL for (int quad = 0; quad < 8; ++quad) quads[quad][output] =
          InPairs ? read<uint16_t>(from + 2 * quad) : read<uint32_t>(from + 4 * quad);
    }
    UNROLL for (int quad = 0; quad < 8; ++quad) for (int output = 0; output < kTile; ++output) {
      uint32_t codes = InPairs ? spread(quads[quad][output]) : quads[quad][output];
      const CodeField low = low_field(CodeBits, quad), top = top_field(CodeBits, quad);
      words[low.row][output] |= (codes & low.mask()) << low.shift;
      if (top.width) words[top.row][output] |= (codes >> top.place & top.mask()) << top.shift;
    }
    std::memcpy(to, words, sizeof words);
  }
}

KERNEL(tile_codes) {
  Tensor rows = call.input(Dtype::u8, {any, any});
  Tensor tiles = call.updated(Dtype::u8, {ceil_div(rows.shape[0], kTile), any, any, 64});
  bool in_pairs = call.flag();
  int64_t groups = tiles.shape[1], bits = tiles.shape[2];
  accept(rows.is_contiguous() && tiles.is_contiguous() && rows.shape[1] * (1 + in_pairs) == groups * kGroup);
  accept(bits == 4 || (!in_pairs && ((bits >= 2 && bits <= 6) || bits == 8)));
  auto* fill = in_pairs    ? fill_tile<4, true>
               : bits == 2 ? fill_tile<2, false>
               : bits == 3 ? fill_tile<3, false>
               : bits == 4 ? fill_tile<4, false>
               : bits == 5 ? fill_tile<5, false>
               : bits == 6 ? fill_tile<6, false>
                           : fill_tile<8, false>;

  call.launch(rows.shape[0] * rows.shape[1], [=](const Worker& worker) {
    for (auto [tile, end] = worker.share(tiles.shape[0]); tile < end; ++tile)
      fill(tiles.at(tile), rows, tile * kTile, groups);
  });
}

}  // namespace
}  // namespace gs
