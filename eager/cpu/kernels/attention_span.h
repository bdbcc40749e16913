// A tile of queries on one span of the cache: their scores, the softmax of those, and the weighted values.
#pragma once

#include <span>

#include "activations.h"
#include "attention_plan.h"
#include "elements.h"
#include "panel.h"

namespace gs::attention {

constexpr int64_t kWideningQueries = 36;  // with fewer, a widened copy of a span does not pay

inline void load_head(const Plan& p, float* to, Strided head) {
  if (p.uses_pairs) copy_row({reinterpret_cast<char*>(to), head.dtype, sizeof(BF16)}, head, p.head_dim);
  else load_row(to, head, p.head_dim);
}

// The queries are scaled as they are loaded. If they stay bf16 pairs, the scores are scaled instead.
inline void load_queries(const Plan& p, const Worker& worker, const Tile& tile) {
  each_query(p, tile, [&](int64_t i, int64_t token, int64_t head, int64_t) {
    float* query = worker[p.queries] + i * p.query_stride;
    load_head(p, query, row_of(p.q, token, head));
    for (int64_t dim = 0; !p.uses_pairs && dim < p.head_dim; dim += kLanes)
      store(query + dim, load(query + dim) * p.scale);
  });
}

// Hides all of `count` scores but [first_seen, visible), and returns the largest that is left.
INLINE float mask(float* scores, int64_t first_seen, int64_t visible, int64_t count) {
  if (first_seen > 0) std::fill_n(scores, std::min(first_seen, count), -kInf);
  for (int64_t i = std::max<int64_t>(visible, 0); i < count; i += kLanes) store(scores + i, splat(-kInf));
  Vec even = splat(-kInf), odd = even;
  if (count == kSpan) UNROLL for (int64_t i = 0; i < kSpan; i += 2 * kLanes) {
      even = larger(load(scores + i), even);
      odd = larger(load(scores + i + kLanes), odd);
    }
  else
    for (int64_t i = 0; i < count; i += kLanes) even = larger(load(scores + i), even);
  return reduce(larger(even, odd), larger);
}

// Copies `count` slots' keys of one block into [dim or pair][kScoreStride].
inline const char* staged_keys(const Plan& p, const Worker& worker, const char* keys, int64_t count) {
  float *staged = worker[p.staged], *row = worker[p.row];
  for (int64_t slot = 0; slot < count; ++slot) {
    load_head(p, row, {const_cast<char*>(keys) + slot * p.keys.stride[3], p.keys.dtype, p.keys.stride[2]});
    for (int64_t dim = 0; dim < p.head_dim >> p.uses_pairs; ++dim) staged[dim * kScoreStride + slot] = row[dim];
  }
  return reinterpret_cast<char*>(staged);
}

// Rows of `count` elements become rows of float32, or of pairs. `to` has room for whole vectors.
template <class T>
INLINE void widen_rows(float* to, int64_t to_stride, const char* from, int64_t from_stride, int64_t rows,
                       int64_t count) {
  const int64_t whole = count / kLanes * kLanes;
  for (; rows > 0; --rows, to += to_stride, from += from_stride) {
    for (int64_t i = 0; i < whole; i += kLanes)
      store(to + i, load_step<T, false>(from + i * sizeof(T), from_stride, 0));
    if (whole < count) store(to + whole, load_step<T, true>(from + whole * sizeof(T), from_stride, count - whole));
  }
}

// The keys or values of one span, a quarter in each stream. That is a block, if blocks have the usual size.
inline Upcoming upcoming(const Plan& p, const Tensor& cache, const Tile& tile, int64_t span) {
  Upcoming next;
  for (int64_t quarter = 0; quarter < 4; ++quarter) {
    int64_t at = std::min(span * kSpan + quarter * kSpan / 4, tile.position), size = p.block_size;
    next.streams[quarter] =
        cache.at(p.tables.integer(tile.row, at / size), tile.kv_head) + at % size * p.value_dim * size_of(cache.dtype);
  }
  return next;
}

// One span of a tile's keys, as it lies in the cache's blocks.
struct Span {
  int64_t begin, count;
  const Part *parts, *parts_end;
  float* copy;  // for its keys and then its values, if the tile has enough queries to share one

  int64_t width() const { return round_up(count, kLanes); }
  std::span<const Part> each_part() const { return {parts, parts_end}; }
};

inline Span span_of(const Plan& p, const Worker& worker, const Tile& tile, int64_t span) {
  const int64_t begin = span * kSpan, end = std::min(begin + kSpan, tile.end);
  Part* last = worker[p.parts];
  for (int64_t at = begin, index = at / p.block_size, offset = at % p.block_size; at < end; ++index, offset = 0) {
    *last = {p.tables.integer(tile.row, index), offset, at - begin, std::min(p.block_size - offset, end - at)};
    at += last++->count;
  }
  const bool widens = p.widens && tile.tokens * p.group >= kWideningQueries;
  return {begin, end - begin, worker[p.parts], last, widens ? worker[p.staged] : nullptr};
}

// Both matmuls take an 8-bit cache's codes as they are. The scales go into the scores, and then into the weights.
inline void scale_by(const Plan& p, const Worker& worker, const Tile& tile, const Span& span, float* scores,
                     int which) {
  float* scales = worker[p.span_scales];
  for (auto [block, offset, column, count] : span.each_part())
    load_row(scales + column, row_of(p.scales, block, tile.kv_head, which, offset), count);
  for (float* row = scores; row < scores + tile.tokens * p.group * kScoreStride; row += kScoreStride)
    for (int64_t i = 0; i < span.count; i += kLanes) store(row + i, load(row + i) * load(scales + i));
}

// Turns the tile's scores into weights, each relative to its query's maximum in this span.
inline void softmax(const Plan& p, const Worker& worker, const Tile& tile, const Span& span, float* scores,
                    float* partials) {
  const int64_t queries = tile.tokens * p.group, width = span.width();
  if (p.scales) scale_by(p, worker, tile, span, scores, 0);
  for (float* row = scores; p.cap > 0 && row < scores + queries * kScoreStride; row += kScoreStride)
    for (int64_t i = 0; i < width; i += kLanes) store(row + i, tanh(load(row + i) * (1 / p.cap)) * p.cap);
  each_query(p, tile, [&](int64_t i, int64_t token, int64_t, int64_t position) {
    p.maximum(partials + i * p.stride) = mask(scores + i * kScoreStride, p.first_seen(position) - span.begin,
                                              p.last_seen(token, position) + 1 - span.begin, width);
  });
  // Each row's sums wait in its spare vector, so that folding them does not hold up the next row.
  for (int64_t i = 0; i < queries; ++i) {
    const float maximum = p.maximum(partials + i * p.stride), shift = maximum == -kInf ? 0 : maximum;
    float* row = scores + i * kScoreStride;
    store(row + kSpan, exponentiate(row, width, [shift](Vec x) { return x - shift; }));
  }
  for (int64_t i = 0; i < queries; ++i)
    p.sum(partials + i * p.stride) = reduce(load(scores + i * kScoreStride + kSpan), add);
  if (p.scales) scale_by(p, worker, tile, span, scores, 1);
}

// Queries times keys, and the softmax of that. The keys are of type K, and a copy of them is of type Copy.
template <class K, class Copy>
void weigh(const Plan& p, const Worker& worker, const Tile& tile, const Span& span, Upcoming next, float* partials) {
  const int64_t together = p.uses_pairs ? 2 : 1, key_stride = together * p.keys.stride[2];
  Panel whole{.c = worker[p.scores],
              .c_stride = kScoreStride,
              .a = worker[p.queries] + tile.first_query * p.query_stride,
              .a_stride = p.query_stride,
              .b = reinterpret_cast<char*>(span.copy),
              .b_stride = kScoreBytes,
              .rows = tile.tokens * p.group,
              .depth = p.head_dim / together,
              .columns = span.width(),
              .accumulate = false,
              .upcoming = &next,
              .factor = p.scale};
  for (auto [block, offset, column, count] : span.each_part()) {
    Panel part = whole;
    part.c += column;
    part.b = p.keys.at(block, tile.kv_head, 0, offset);
    // Whole vectors are faster, and the scores of unwritten slots are never used.
    part.columns = p.is_staged ? count : std::min(round_up(count, kLanes), p.block_size - offset);
    if (span.copy) {
      widen_rows<K>(span.copy + column, kScoreStride, part.b, key_stride, part.depth, part.columns);
    } else if (p.is_staged) {
      part.b = staged_keys(p, worker, part.b, count);
      multiply_panel<Copy>(part);
    } else {
      part.b_stride = key_stride;
      multiply_panel<K, PanelPrefetch::upcoming>(part);
    }
  }
  if (!span.copy) return softmax(p, worker, tile, span, whole.c, partials);
  // A few tokens at a time, so that their scores stay in L1.
  for (Tile some = tile; some.token < tile.token + tile.tokens;
       some.token += some.tokens, some.position += some.tokens) {
    some.tokens = std::min(p.softmax_tokens, tile.token + tile.tokens - some.token);
    whole.rows = some.tokens * p.group;
    if (some.token == tile.token) multiply_panel<Copy, PanelPrefetch::upcoming>(whole);
    else multiply_panel<Copy>(whole);
    softmax(p, worker, some, span, whole.c, partials);
    whole.a += whole.rows * whole.a_stride;
    whole.c += whole.rows * whole.c_stride;
    partials += whole.rows * p.stride;
  }
}

// Weights times values.
template <class T>
void sum_values(const Plan& p, const Worker& worker, const Tile& tile, const Span& span, Upcoming next,
                float* partials) {
  const int64_t copy_stride = round_up(p.value_dim, kLanes) | kLanes;  // an odd count spreads over L1's sets
  const Panel whole{.c = partials,
                    .c_stride = p.stride,
                    .a = worker[p.scores],
                    .a_stride = kScoreStride,
                    .b = reinterpret_cast<char*>(span.copy),
                    .b_stride = copy_stride * int64_t(sizeof(float)),
                    .rows = tile.tokens * p.group,
                    .depth = span.count,
                    .columns = p.value_dim,
                    .accumulate = false,
                    .upcoming = &next};
  for (auto [block, offset, column, count] : span.each_part()) {
    Panel part = whole;
    part.a += column;
    part.b = p.values.at(block, tile.kv_head, offset);
    part.b_stride = p.values.stride[2];
    part.depth = count;
    part.accumulate = column > 0;
    if (!span.copy) multiply_panel<T, PanelPrefetch::upcoming>(part);
    else widen_rows<T>(span.copy + column * copy_stride, copy_stride, part.b, part.b_stride, count, p.value_dim);
  }
  if (span.copy) multiply_panel<float, PanelPrefetch::upcoming>(whole);
}

// Each of the two matmuls prefetches for the next.
template <class T>
void attend_together(const Plan& p, const Worker& worker, const Tile& tile, const Tile& next_tile, int64_t index,
                     float* partials) {
  const Span span = span_of(p, worker, tile, index);
  const Upcoming values = upcoming(p, p.values, tile, index);
  if constexpr (kHasPairDot && std::is_same_v<T, BF16>)
    if (p.uses_pairs) weigh<TwoRows, Paired>(p, worker, tile, span, values, partials);
  if (!p.uses_pairs) weigh<T, float>(p, worker, tile, span, values, partials);
  const Upcoming keys = index + 1 < tile.end_span ? upcoming(p, p.keys, tile, index + 1)
                                                  : upcoming(p, p.keys, next_tile, next_tile.first_span);
  sum_values<T>(p, worker, tile, span, keys, partials);
}

inline bool has_nan(const Plan& p, const float* partials, int64_t queries) {
  Vec sum{};
  for (; queries > 0; --queries, partials += p.stride)
    for (int64_t i = 0; i < p.value_dim; i += kLanes) sum += first(load(partials + i), p.value_dim - i, 0);
  return std::isnan(reduce(sum, add));
}

// Writes the partial of each of the tile's queries for one span. `next_tile` is prefetched.
template <class T>
void attend(const Plan& p, const Worker& worker, const Tile& tile, const Tile& next_tile, int64_t span,
            float* partials) {
  attend_together<T>(p, worker, tile, next_tile, span, partials);
  if (!tile.joins_rows || !has_nan(p, partials, tile.tokens * p.group)) return;
  // A value that is not finite spoils a result even at a weight of zero, and must not spoil another row's.
  Tile one = tile;
  for (one.tokens = 1; one.token < tile.token + tile.tokens; ++one.token, ++one.position, one.first_query += p.group)
    if (one.end = one.position + 1; one.end > span * kSpan)
      attend_together<T>(p, worker, one, next_tile, span, partials + one.first_query * p.stride);
}

}  // namespace gs::attention
