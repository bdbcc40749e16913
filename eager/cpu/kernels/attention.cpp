// Attention, on a plain or an 8-bit cache. The context is cut into spans at absolute positions. Each span gives every
// query a partial softmax, and the partials are merged in order. So a query gets the same bits alone or in a tile, with
// any block size, and whether one thread takes all of its spans or several threads share them.
#include <cmath>
#include <numbers>

#include "activations.h"
#include "elements.h"
#include "packing.h"
#include "panel.h"
#include "runtime/call.h"
#include "simd/exponential.h"
#include "simd/lanes.h"

namespace gs {
namespace {

constexpr int64_t kSpan = 128, kScoreStride = kSpan + kLanes, kScoreBytes = kScoreStride * sizeof(float);
constexpr int64_t kTileQueries = 24, kStagedTileQueries = 96;
constexpr int64_t kWideningQueries = 36;  // with fewer, a widened copy of a span does not pay
constexpr int64_t kFewTokens = 12;        // up to this many, threads share out spans as well as heads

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
  int64_t window, group, head_dim, value_dim, block_size, tile_tokens, query_stride;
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

void check(const Plan& p) {
  check_query_starts(p.starts, p.q.shape[0]);
  int64_t capacity = p.tables.shape[1] * p.block_size;
  for (int64_t row = 0; row < p.tables.shape[0]; ++row) {
    int64_t queries = p.starts.integer(row + 1) - p.starts.integer(row);
    int64_t blocks = ceil_div(checked("seq_lens", p.seq_lens.integer(row), queries, capacity + 1), p.block_size);
    for (int64_t i = 0; i < blocks; ++i) checked("block_tables", p.tables.integer(row, i), 0, p.keys.shape[0]);
    for (int64_t end = p.starts.integer(row + 1), token = end - queries; p.ahead && token < end; ++token)
      checked("ahead", p.ahead.integer(token), 0, end - token);
  }
}

// Whether this row and the next have a token each, and the next sees the same keys and one more.
bool is_continued(const Plan& p, int64_t row) {
  if (row + 1 == p.tables.shape[0] || p.seq_lens.integer(row + 1) != p.seq_lens.integer(row) + 1) return false;
  for (int64_t each : {row, row + 1})
    if (p.starts.integer(each + 1) - p.starts.integer(each) != 1) return false;
  for (int64_t i = ceil_div(p.seq_lens.integer(row), p.block_size) - 1; i >= 0; --i)
    if (p.tables.integer(row, i) != p.tables.integer(row + 1, i)) return false;
  return true;
}

// Lists the tiles in the order of the cache's memory, and returns their number. With `spans_apart`, each span makes
// tiles of its own.
int64_t list_tiles(const Plan& p, Tile* tiles, bool spans_apart) {
  Tile* next = tiles;
  for (int64_t row = 0; row < p.tables.shape[0]; ++row) {
    const int64_t start = p.starts.integer(row), first_row = row;
    while (is_continued(p, row)) ++row;
    const int64_t end = p.starts.integer(row + 1), shift = p.seq_lens.integer(row) - end;
    for (int64_t head = 0; head < (spans_apart ? 1 : p.keys.shape[1]); ++head)
      for (int64_t token = start; token < end; token += p.tile_tokens) {
        int64_t count = std::min(p.tile_tokens, end - token), position = token + shift, seen = position + count;
        for (int64_t t = 0; p.ahead && t < count; ++t) seen = std::max(seen, p.last_seen(token + t, position + t) + 1);
        Tile tile{.row = row,
                  .kv_head = head,
                  .token = token,
                  .tokens = count,
                  .position = position,
                  .first_span = p.first_span(position),
                  .end_span = ceil_div(seen, kSpan),
                  .end = seen,
                  .joins_rows = row > first_row};
        if (!spans_apart) *next++ = tile;
        for (int64_t span = tile.first_span; spans_apart && span < tile.end_span; ++span)
          for (int64_t each = 0; each < p.keys.shape[1]; ++each)
            *next++ = {row, each, token, count, position, span, span + 1, seen, tile.joins_rows};
      }
  }
  return next - tiles;
}

// Visits each query of a tile as (index, token, head, position).
template <class Visit>
INLINE void each_query(const Plan& p, const Tile& tile, Visit visit) {
  for (int64_t t = 0, i = 0; t < tile.tokens; ++t)
    for (int64_t g = 0; g < p.group; ++g) visit(i++, tile.token + t, tile.kv_head * p.group + g, tile.position + t);
}

void load_head(const Plan& p, float* to, Strided head) {
  if (p.uses_pairs) copy_row({reinterpret_cast<char*>(to), head.dtype, sizeof(BF16)}, head, p.head_dim);
  else load_row(to, head, p.head_dim);
}

// The queries are scaled as they are loaded. If they stay bf16 pairs, the scores are scaled instead.
void load_queries(const Plan& p, const Worker& worker, const Tile& tile) {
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
  Vec largest = splat(-kInf);
  for (int64_t i = 0; i < count; i += kLanes) largest = larger(load(scores + i), largest);
  return reduce(largest, larger);
}

// Turns scores into weights relative to their maximum, and returns their sum.
INLINE float exponentiate(float* scores, int64_t count, float maximum) {
  Vec sum{}, shift = splat(maximum == -kInf ? 0 : maximum);
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec weights = exp2(load(scores + i) - shift);
    store(scores + i, weights);
    sum += weights;
  }
  return reduce(sum, add);
}

// Copies `count` slots' keys of one block into [dim or pair][kScoreStride].
const char* staged_keys(const Plan& p, const Worker& worker, const char* keys, int64_t count) {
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
Upcoming upcoming(const Plan& p, const Tensor& cache, const Tile& tile, int64_t span) {
  Upcoming next;
  for (int64_t quarter = 0; quarter < 4; ++quarter) {
    int64_t at = std::min(span * kSpan + quarter * kSpan / 4, tile.position), size = p.block_size;
    next.streams[quarter] =
        cache.at(p.tables.integer(tile.row, at / size), tile.kv_head) + at % size * p.value_dim * size_of(cache.dtype);
  }
  return next;
}

template <class T>
void attend_together(const Plan& p, const Worker& worker, const Tile& tile, const Tile& next_tile, int64_t span,
                     float* partials) {
  const int64_t stride = p.stride;
  int64_t begin = span * kSpan, end = std::min(begin + kSpan, tile.end);
  int64_t queries = tile.tokens * p.group;
  float* scores = worker[p.scores];
  Part *parts = worker[p.parts], *last = parts;
  for (int64_t at = begin, index = at / p.block_size, offset = at % p.block_size; at < end; ++index, offset = 0) {
    *last = {p.tables.integer(tile.row, index), offset, at - begin, std::min(p.block_size - offset, end - at)};
    at += last++->count;
  }
  auto each_block = [&](auto visit) {
    for (const Part* part = parts; part < last; ++part) visit(part->block, part->offset, part->column, part->count);
  };
  Upcoming next = upcoming(p, p.values, tile, span);  // each matmul prefetches for the next
  const bool widens = p.widens && queries >= kWideningQueries;
  float* wide = widens ? worker[p.staged] : nullptr;
  const int64_t width = round_up(end - begin, kLanes);

  // The scores: queries times keys. The keys are of type K, and a copy of them is of type Copy.
  auto score = [&]<class K, class Copy>(K, Copy) {
    const int64_t together = p.uses_pairs ? 2 : 1, depth = p.head_dim / together,
                  key_stride = together * p.keys.stride[2];
    Panel whole{.c = scores,
                .c_stride = kScoreStride,
                .a = worker[p.queries] + tile.first_query * p.query_stride,
                .a_stride = p.query_stride,
                .b = reinterpret_cast<char*>(wide),
                .b_stride = kScoreBytes,
                .rows = queries,
                .depth = depth,
                .columns = width,
                .accumulate = false,
                .upcoming = &next,
                .factor = p.scale};
    each_block([&](int64_t block, int64_t offset, int64_t column, int64_t count) {
      Panel part = whole;
      part.c += column;
      part.b = p.keys.at(block, tile.kv_head, 0, offset);
      // Whole vectors are faster, and the scores of unwritten slots are never used.
      part.columns = p.is_staged ? count : std::min(round_up(count, kLanes), p.block_size - offset);
      if (widens) {
        widen_rows<K>(wide + column, kScoreStride, part.b, key_stride, depth, part.columns);
      } else if (p.is_staged) {
        part.b = staged_keys(p, worker, part.b, count);
        multiply_panel<Copy>(part);
      } else {
        part.b_stride = key_stride;
        multiply_panel<K, PanelPrefetch::upcoming>(part);
      }
    });
    if (widens) multiply_panel<Copy>(whole);
  };
  if constexpr (kHasPairDot && std::is_same_v<T, BF16>)
    if (p.uses_pairs) score(TwoRows{}, Paired{});
  if (!p.uses_pairs) score(T{}, float{});
  // Both matmuls take the codes as they are, and the scales go into the scores and then into the weights.
  auto scale_by = [&](int which) {
    float* scales = worker[p.span_scales];
    each_block([&](int64_t block, int64_t offset, int64_t column, int64_t count) {
      load_row(scales + column, row_of(p.scales, block, tile.kv_head, which, offset), count);
    });
    for (float* row = scores; row < scores + queries * kScoreStride; row += kScoreStride)
      for (int64_t i = 0; i < end - begin; i += kLanes) store(row + i, load(row + i) * load(scales + i));
  };
  if (p.scales) scale_by(0);
  for (float* row = scores; p.cap > 0 && row < scores + queries * kScoreStride; row += kScoreStride)
    for (int64_t i = 0; i < width; i += kLanes) store(row + i, tanh(load(row + i) * (1 / p.cap)) * p.cap);

  // The softmax of this span.
  each_query(p, tile, [&](int64_t i, int64_t token, int64_t, int64_t position) {
    p.maximum(partials + i * stride) = mask(scores + i * kScoreStride, p.first_seen(position) - begin,
                                            p.last_seen(token, position) + 1 - begin, width);
  });
  for (int64_t i = 0; i < queries; ++i)
    p.sum(partials + i * stride) = exponentiate(scores + i * kScoreStride, width, p.maximum(partials + i * stride));
  if (p.scales) scale_by(1);

  // The partial results: weights times values.
  const int64_t wide_stride = round_up(p.value_dim, kLanes) | kLanes;  // an odd count spreads over L1's sets
  next = span + 1 < tile.end_span ? upcoming(p, p.keys, tile, span + 1)
                                  : upcoming(p, p.keys, next_tile, next_tile.first_span);
  each_block([&](int64_t block, int64_t offset, int64_t column, int64_t count) {
    const char* values = p.values.at(block, tile.kv_head, offset);
    if (widens)
      return widen_rows<T>(wide + column * wide_stride, wide_stride, values, p.values.stride[2], count, p.value_dim);
    multiply_panel<T, PanelPrefetch::upcoming>({.c = partials,
                                                .c_stride = stride,
                                                .a = scores + column,
                                                .a_stride = kScoreStride,
                                                .b = values,
                                                .b_stride = p.values.stride[2],
                                                .rows = queries,
                                                .depth = count,
                                                .columns = p.value_dim,
                                                .accumulate = column > 0,
                                                .upcoming = &next});
  });
  if (widens)
    multiply_panel<float>({.c = partials,
                           .c_stride = stride,
                           .a = scores,
                           .a_stride = kScoreStride,
                           .b = reinterpret_cast<char*>(wide),
                           .b_stride = wide_stride * int64_t(sizeof(float)),
                           .rows = queries,
                           .depth = end - begin,
                           .columns = p.value_dim,
                           .accumulate = false});
}

bool has_nan(const Plan& p, const float* partials, int64_t queries) {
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

// One step of the online softmax: adds a span's partial to a query's total.
void merge(const Plan& p, float* total, float* partial) {
  bool has_new_max = p.maximum(partial) > p.maximum(total);
  float rescale = exp2(splat(-std::abs(p.maximum(partial) - p.maximum(total))))[0];
  float old_weight = has_new_max ? rescale : 1, new_weight = has_new_max ? 1 : rescale;
  for (int64_t i = 0; i < p.value_dim; i += kLanes)
    store(total + i, fma(load(partial + i), splat(new_weight), load(total + i) * old_weight));
  p.sum(total) = p.sum(partial) * new_weight + p.sum(total) * old_weight;
  if (has_new_max) p.maximum(total) = p.maximum(partial);
}

// Divides a query's total by its sum, and rounds it into the output.
void write_result(const Plan& p, float* total, int64_t token, int64_t head) {
  if (p.sinks) {
    float sink[kLanes];
    load_row(sink, row_of(p.sinks, head), 1);
    p.sum(total) += std::exp2(sink[0] * std::numbers::log2e - p.maximum(total));
  }
  float inverse = 1 / p.sum(total);
  for (int64_t i = 0; i < p.value_dim; i += kLanes) store(total + i, load(total + i) * inverse);
  store_row(row_of(p.out, token, head * p.value_dim), total, p.value_dim);
}

void clear_padding(const Plan& p) {
  int64_t real = p.starts.integer(p.tables.shape[0]);
  if (real < p.out.shape[0])
    std::memset(p.out.at(real), 0, (p.out.shape[0] - real) * p.out.shape[1] * size_of(p.out.dtype));
}

template <class T>
void attend_to_all_spans(const Plan& p, const Worker& worker, const Tile& tile, const Tile& next_tile) {
  float *totals = worker[p.totals], *partials = worker[p.partials];
  attend<T>(p, worker, tile, next_tile, tile.first_span, totals);
  for (int64_t span = tile.first_span + 1; span < tile.end_span; ++span) {
    attend<T>(p, worker, tile, next_tile, span, partials);
    each_query(p, tile, [&](int64_t i, int64_t token, int64_t, int64_t position) {
      if (span == p.first_span(position)) std::copy_n(partials + i * p.stride, p.stride, totals + i * p.stride);
      else if (span > p.first_span(position) && p.last_seen(token, position) >= span * kSpan)
        merge(p, totals + i * p.stride, partials + i * p.stride);
    });
  }
  each_query(p, tile, [&](int64_t i, int64_t token, int64_t head, int64_t) {
    write_result(p, totals + i * p.stride, token, head);
  });
}

// Whether the threads share out spans. That costs a trip through memory, so whole tiles go first if there are enough.
bool needs_spans_apart(const Plan& p, const Worker& worker, int64_t whole_tiles) {
  auto is_long = [](const Tile& tile) { return tile.end_span - tile.first_span > 1; };
  const Tile* tiles = worker[p.tiles];
  return p.shared && whole_tiles < 8 * worker.threads && std::any_of(tiles, tiles + whole_tiles, is_long);
}

template <class T>
void attend_to_tiles(const Plan& p, const Worker& worker) {
  const Tile* tiles = worker[p.tiles];
  int64_t count = list_tiles(p, worker[p.tiles], false);
  const bool spans_apart = needs_spans_apart(p, worker, count);
  if (worker.thread == 0 && p.shared) *p.has_partials = spans_apart;
  if (spans_apart) count = list_tiles(p, worker[p.tiles], true);
  // Whole tiles differ widely in their work, so they are taken a few at a time.
  for (Range run; run = worker.claim(count, 1, spans_apart ? count : 2), run.begin < run.end;)
    for (int64_t i = run.begin; i < run.end; ++i) {
      const Tile &tile = tiles[i], &next_tile = tiles[std::min(i + 1, count - 1)];
      load_queries(p, worker, tile);
      if (!spans_apart) attend_to_all_spans<T>(p, worker, tile, next_tile);
      else
        attend<T>(p, worker, tile, next_tile, tile.first_span,
                  p.shared_partial(tile.kv_head, tile.first_span, tile.token));
    }
}

void merge_spans(const Plan& p, const Worker& worker) {
  if (!*p.has_partials) return;
  const Tile* tiles = worker[p.tiles];
  for (auto [index, end] = worker.share(list_tiles(p, worker[p.tiles], false)); index < end; ++index) {
    const Tile& tile = tiles[index];
    each_query(p, tile, [&](int64_t i, int64_t token, int64_t head, int64_t position) {
      auto partial = [&](int64_t span) { return p.shared_partial(tile.kv_head, span, tile.token) + i * p.stride; };
      const int64_t first_span = p.first_span(position);
      for (int64_t span = first_span + 1; span * kSpan <= p.last_seen(token, position); ++span)
        merge(p, partial(first_span), partial(span));
      write_result(p, partial(first_span), token, head);
    });
  }
}

KERNEL(paged_attention) {
  Plan p{};
  p.q = call.input(floating, {any, any, any});
  int64_t tokens = p.q.shape[0], heads = p.q.shape[1];
  p.head_dim = p.q.shape[2];
  p.keys = call.input(Dtype::any_dtype, {any, any, p.head_dim, any});
  int64_t kv_heads = p.keys.shape[1];
  p.block_size = p.keys.shape[3];
  const bool is_quantised = p.keys.dtype == Dtype::i8;
  accept(is_quantised || p.keys.dtype == p.q.dtype);
  p.values = call.input(p.keys.dtype, {p.keys.shape[0], kv_heads, p.block_size, is_quantised ? p.head_dim : any});
  p.value_dim = p.values.shape[3];
  p.tables = call.input(Dtype::i64, {any, any});
  int64_t rows = p.tables.shape[0], capacity = p.tables.shape[1] * p.block_size;
  p.starts = call.input(Dtype::i64, {rows + 1});
  p.seq_lens = call.input(Dtype::i64, {rows});
  p.scale = call.number() * std::numbers::log2e;
  p.window = call.integer();
  if (!call.skip_none()) {
    p.cap = call.number() * std::numbers::log2e;
    accept(p.cap > 0);
  }
  p.sinks = call.optional(floating, {heads});
  p.ahead = call.optional(Dtype::i64, {tokens});
  p.scales = call.optional(Dtype::f32, {p.keys.shape[0], kv_heads, 2, p.block_size});
  accept(bool(p.scales) == is_quantised);
  accept(p.window >= 0 && p.window < int64_t(1) << 31 && p.value_dim > 0 && p.value_dim <= p.head_dim);
  accept(rows * heads * p.keys.shape[0] * kv_heads * p.head_dim * p.block_size > 0 && heads % kv_heads == 0);
  accept(p.values.is_dense(3) && (p.keys.is_dense(3) || !is_quantised));
  p.is_staged = !p.keys.is_dense(3);
  p.uses_pairs = kHasPairDot && p.keys.dtype == Dtype::bf16 && p.head_dim % 2 == 0;
  p.out = call.output(p.q.dtype, {tokens, heads * p.value_dim});

  p.group = heads / kv_heads;
  p.max_spans = ceil_div(capacity, kSpan);
  bool shares_spans = tokens <= kFewTokens && p.max_spans > 1;
  p.widens = kLanes == 16 && !p.is_staged && !shares_spans;
  p.tile_tokens = std::max<int64_t>(1, (p.is_staged || p.widens ? kStagedTileQueries : kTileQueries) / p.group);
  p.stride = round_up(p.value_dim, kLanes) + kLanes;
  p.query_stride = round_up(p.head_dim, kLanes) + kLanes;
  if (p.is_staged) {
    p.staged = call.scratch(p.head_dim * kScoreStride);
    p.row = call.scratch(p.head_dim);
  }
  if (p.widens) p.staged = call.scratch(p.query_stride * kScoreStride);
  if (is_quantised) p.span_scales = call.scratch(kScoreStride);
  int64_t queries = p.tile_tokens * p.group;
  p.queries = call.scratch(queries * p.query_stride);
  p.scores = call.scratch(queries * kScoreStride);
  p.partials = call.scratch(queries * p.stride);
  p.totals = call.scratch(queries * p.stride);
  p.tiles = call.scratch<Tile>(kv_heads * (shares_spans ? tokens * p.max_spans : tokens / p.tile_tokens + rows));
  p.parts = call.scratch<Part>(kSpan);
  if (shares_spans) {
    p.shared = call.buffer(tokens * heads * p.max_spans * p.stride);
    p.has_partials = call.buffer(1);
  }

  call.launch(tokens * heads * p.head_dim * capacity / 2, [p](const Worker& worker) {
    check(p);
    if (worker.thread == 0) clear_padding(p);
    auto run = [&]<class T>(T) { attend_to_tiles<T>(p, worker); };
    if (p.scales) run(int8_t{});
    else with_type(p.q.dtype, run);
  });
  if (shares_spans)
    call.launch(tokens * heads * p.max_spans * p.stride, [p](const Worker& worker) { merge_spans(p, worker); });
}

}  // namespace
}  // namespace gs
