// Attention, on a plain or an 8-bit cache. The context is cut into spans at absolute positions. Each span gives every
// query a partial softmax, and the partials are merged in order. So a query gets the same bits alone or in a tile, with
// any block size, and whether one thread takes all of its spans or several threads share them.
#include <cmath>
#include <numbers>

#include "attention_span.h"
#include "packing.h"
#include "runtime/call.h"

namespace gs::attention {
namespace {

constexpr int64_t kTileQueries = 24, kStagedTileQueries = 96;
constexpr int64_t kFewTokens = 12;  // up to this many, threads share out spans as well as heads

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

// One step of the online softmax: adds a span's partial to a query's total. Which maximum is larger cannot be
// predicted, so nothing branches on it.
INLINE void merge(const Plan& p, float* total, float* partial) {
  const int64_t value_dim = p.value_dim;
  const Vec old_max = splat(p.maximum(total)), new_max = splat(p.maximum(partial)), one = splat(1);
  const Ints has_new_max = new_max > old_max;
  Vec rescale[] = {has_new_max ? old_max - new_max : new_max - old_max};
  exp2_each(rescale);
  const Vec old_weight = has_new_max ? rescale[0] : one, new_weight = has_new_max ? one : rescale[0];
  p.sum(total) = p.sum(partial) * new_weight[0] + p.sum(total) * old_weight[0];
  p.maximum(total) = (has_new_max ? new_max : old_max)[0];
  for (int64_t i = 0; i < value_dim; i += kLanes)
    store(total + i, fma(load(partial + i), new_weight, load(total + i) * old_weight));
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
  p.softmax_tokens = std::max<int64_t>(1, kTileQueries / p.group);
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
}  // namespace gs::attention
