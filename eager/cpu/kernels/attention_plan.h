// What the parts of attention.cpp share: its arguments, its working memory, and a tile of its work.
#pragma once

#include "runtime/launch.h"

namespace gs::attention {

constexpr int64_t kSpan = 128, kScoreStride = kSpan + kLanes, kScoreBytes = kScoreStride * sizeof(float);

// Neighbouring tokens of one row, with all the query heads of one KV head, over some spans. Query i is token i / group.
struct Tile {
  int64_t row, kv_head, token, tokens, position, first_span, end_span;
  int64_t end;      // of the keys that any of its tokens sees
  bool joins_rows;  // its tokens are those of rows that continue each other, as drafts do, and `row` is the last
  int64_t first_query = 0;  // among those that are loaded
};

// The part of a span that lies in one block.
struct Part {
  int64_t block, offset, column, count;
};

struct Plan {
  Tensor q, keys, values, scales, tables, starts, seq_lens, sinks, ahead, out;
  float scale, cap;  // times log2(e), for a softmax in base 2; a cap of 0 is none
  int64_t window, group, head_dim, value_dim, block_size, tile_tokens, softmax_tokens, query_stride;
  bool is_staged;   // the keys do not lie [dim][slot], so each block's keys are first copied that way
  bool widens;      // many queries share a float32 copy of each span
  bool uses_pairs;  // queries and keys stay bf16, two dims in each float, for a CPU that multiplies such pairs
  int64_t stride;   // of a partial: the weighted values, then a vector that holds the maximum and the sum
  Scratch<float> queries, scores, partials, totals, staged, row, span_scales;
  Scratch<Tile> tiles;
  Scratch<Part> parts;
  float* shared;        // partials as [kv_head][span][token][group], when threads share out spans
  float* has_partials;  // whether they have done so in this run
  int64_t max_spans;

  int64_t first_seen(int64_t position) const { return window ? std::max<int64_t>(0, position - window + 1) : 0; }
  int64_t last_seen(int64_t token, int64_t position) const {
    return ahead ? position + ahead.integer(token) : position;
  }
  int64_t first_span(int64_t position) const { return first_seen(position) / kSpan; }
  float& maximum(float* partial) const { return partial[stride - kLanes]; }
  float& sum(float* partial) const { return partial[stride - kLanes + 1]; }
  float* shared_partial(int64_t kv_head, int64_t span, int64_t token) const {
    return shared + ((kv_head * max_spans + span) * q.shape[0] + token) * group * stride;
  }
};

// Visits each query of a tile as (index, token, head, position).
template <class Visit>
INLINE void each_query(const Plan& p, const Tile& tile, Visit visit) {
  for (int64_t t = 0, i = 0; t < tile.tokens; ++t)
    for (int64_t g = 0; g < p.group; ++g) visit(i++, tile.token + t, tile.kv_head * p.group + g, tile.position + t);
}

}  // namespace gs::attention
