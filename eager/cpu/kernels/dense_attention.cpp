// Attention over keys and values as a model's own code holds them. A tile of queries goes through the keys a span at a
// time, with an online softmax. A span that no query may see is skipped, so padding costs next to nothing.
#include "elements.h"
#include "panel.h"
#include "runtime/call.h"
#include "simd/exponential.h"
#include "simd/lanes.h"

namespace gs {
namespace {

constexpr int64_t kSpan = 128, kScoreStride = kSpan + kLanes;
constexpr int64_t kTileQueries = 192;
constexpr int64_t kFewQueries = 8;  // of one KV head; more share a transposed copy of each span's keys

struct Plan {
  Tensor q, keys, values, mask, out;
  float scale;
  bool is_causal, has_few_queries;
  int64_t group, query_stride, total_stride;
  Scratch<float> queries, scores, totals, max_scores, sums, rows, transposed, bias;
};

// Some of the queries of one KV head. Query i is at position i / group, in that head's (i % group)-th query head.
struct Tile {
  int64_t row, kv_head, first, count;
};

struct Rows {
  const char* data;
  int64_t stride;
  Dtype dtype;
};

template <class Visit>
INLINE void each_query(const Plan& p, const Tile& tile, Visit visit) {
  for (int64_t i = 0, position = tile.first / p.group, member = tile.first % p.group; i < tile.count; ++i) {
    visit(i, tile.kv_head * p.group + member, position);
    if (++member == p.group) {
      member = 0;
      ++position;
    }
  }
}

// A span's keys or values in place, if they are whole vectors, or else as a float32 copy.
Rows rows_of(const Plan& p, const Worker& worker, const Tensor& t, const Tile& tile, int64_t begin, int64_t count) {
  if (t.is_dense(3) && t.shape[3] % kLanes == 0) return {t.at(tile.row, tile.kv_head, begin), t.stride[2], t.dtype};
  int64_t stride = round_up(t.shape[3], kLanes);
  float* copy = worker[p.rows];
  for (int64_t i = 0; i < count; ++i)
    load_row(copy + i * stride, row_of(t, tile.row, tile.kv_head, begin + i), t.shape[3]);
  return {reinterpret_cast<char*>(copy), stride * int64_t(sizeof(float)), Dtype::f32};
}

// What the mask adds to one query's scores. It is kept while the queries share it.
struct Bias {
  float* values;
  const char* source = nullptr;

  const float* of(const Plan& p, int64_t row, int64_t head, int64_t position, int64_t begin, int64_t count) {
    Strided from = row_of(p.mask, row, head, position, begin);
    if (from.dtype == Dtype::f32 && from.step == sizeof(float) && count % kLanes == 0)
      return reinterpret_cast<const float*>(from.data);
    if (std::exchange(source, from.data) == from.data) return values;
    load_elements(values, from, count);
    for (int64_t i = 0; p.mask.dtype == Dtype::flag && i < count; i += kLanes)
      store(values + i, load(values + i) == 0.0f ? splat(-kInf) : Vec{});
    return values;
  }
};

bool is_hidden(const Plan& p, const Tile& tile, Bias& bias, int64_t begin, int64_t count) {
  bool is_seen = false;
  each_query(p, tile, [&](int64_t, int64_t head, int64_t position) {
    if (is_seen) return;
    const float* values = bias.of(p, tile.row, head, position, begin, count);
    for (int64_t i = 0; i < count; i += kLanes)
      is_seen |= lanes_set(first(load(values + i), count - i, -kInf) != -kInf);
  });
  return !is_seen;
}

template <class T>
void score_by_dots(const Plan& p, const Worker& worker, const Tile& tile, Rows keys, int64_t count) {
  const float* queries = worker[p.queries];
  float* scores = worker[p.scores];
  for (int64_t key = 0; key < count; key += 4) {
    const char* four[4];
    for (int r = 0; r < 4; ++r) four[r] = keys.data + std::min(key + r, count - 1) * keys.stride;
    for (int64_t i = 0; i < tile.count; ++i) {
      Vec sums[4] = {};
      for (int64_t dim = 0; dim < p.q.shape[3]; dim += kLanes) {
        Vec query = load(queries + i * p.query_stride + dim);
        UNROLL for (int r = 0; r < 4; ++r) {
          if (i == 0) __builtin_prefetch(four[r] + 16 * keys.stride + dim * sizeof(T));
          sums[r] = fma(query, load<T>(four[r] + dim * sizeof(T)), sums[r]);
        }
      }
      write(scores + i * kScoreStride + key, sum_each(sums[0], sums[1], sums[2], sums[3]));
    }
  }
}

template <class T>
void score_by_panel(const Plan& p, const Worker& worker, const Tile& tile, Rows keys, int64_t count) {
  float* transposed = worker[p.transposed];
  int64_t width = round_up(count, kLanes);
  transpose_rows<T>(transposed, kScoreStride, keys.data, keys.stride, count, round_up(p.q.shape[3], kLanes));
  multiply_panel<float>({.c = worker[p.scores],
                         .c_stride = kScoreStride,
                         .a = worker[p.queries],
                         .a_stride = p.query_stride,
                         .b = reinterpret_cast<char*>(transposed),
                         .b_stride = kScoreStride * sizeof(float),
                         .rows = tile.count,
                         .depth = p.q.shape[3],
                         .columns = width,
                         .accumulate = false});
}

// Turns one query's scores into weights, of which the first `visible` count. Returns the factor that
// rescales the earlier spans' weights.
INLINE float weigh(float* scores, const float* bias, int64_t visible, int64_t count, float& max_score, float& sum) {
  Vec largest = splat(max_score);
  for (int64_t i = 0; i < count; i += kLanes) {
    Vec x = first(bias ? load(scores + i) + load(bias + i) : load(scores + i), visible - i, -kInf);
    store(scores + i, x);
    largest = larger(x, largest);
  }
  constexpr float kLog2E = 1.44269504f;
  float before = std::exchange(max_score, reduce(largest, larger)), shift = max_score == -kInf ? 0 : max_score;
  Vec sums = exponentiate(scores, count, [shift](Vec x) { return (x - shift) * kLog2E; });
  float rescale = before == max_score ? 1 : std::exp(before - shift);
  sum = sum * rescale + reduce(sums, add);
  return rescale;
}

void attend(const Plan& p, const Worker& worker, const Tile& tile) {
  float *scores = worker[p.scores], *totals = worker[p.totals], *max_scores = worker[p.max_scores],
        *sums = worker[p.sums];
  auto scale = [](float* row, int64_t count, float factor) {
    for (int64_t i = 0; i < count; i += kLanes) store(row + i, load(row + i) * factor);
  };
  const int64_t value_dim = p.values.shape[3], last = (tile.first + tile.count - 1) / p.group;
  each_query(p, tile, [&](int64_t i, int64_t head, int64_t position) {
    load_row(worker[p.queries] + i * p.query_stride, row_of(p.q, tile.row, head, position), p.q.shape[3]);
    scale(worker[p.queries] + i * p.query_stride, p.q.shape[3], p.scale);
    max_scores[i] = -kInf;
    sums[i] = 0;
  });
  std::fill_n(totals, tile.count * p.total_stride, 0.0f);
  int64_t end = p.is_causal ? std::min(last + 1, p.keys.shape[2]) : p.keys.shape[2];
  for (int64_t begin = 0; begin < end; begin += kSpan) {
    int64_t count = std::min(kSpan, end - begin);
    Bias bias{worker[p.bias]};
    if (p.mask && is_hidden(p, tile, bias, begin, count)) continue;
    Rows keys = rows_of(p, worker, p.keys, tile, begin, count);
    with_type(keys.dtype, [&]<class T>(T) {
      if (p.has_few_queries) score_by_dots<T>(p, worker, tile, keys, count);
      else score_by_panel<T>(p, worker, tile, keys, count);
    });
    each_query(p, tile, [&](int64_t i, int64_t head, int64_t position) {
      const float* added = p.mask ? bias.of(p, tile.row, head, position, begin, count) : nullptr;
      int64_t visible = p.is_causal ? std::min(count, position + 1 - begin) : count;
      float rescale = weigh(scores + i * kScoreStride, added, visible, count, max_scores[i], sums[i]);
      if (rescale != 1) scale(totals + i * p.total_stride, value_dim, rescale);
    });
    Rows values = rows_of(p, worker, p.values, tile, begin, count);
    with_type(values.dtype, [&]<class T>(T) {
      multiply_panel<T>({.c = totals,
                         .c_stride = p.total_stride,
                         .a = scores,
                         .a_stride = kScoreStride,
                         .b = values.data,
                         .b_stride = values.stride,
                         .rows = tile.count,
                         .depth = count,
                         .columns = round_up(value_dim, kLanes),
                         .accumulate = true});
    });
  }
  each_query(p, tile, [&](int64_t i, int64_t head, int64_t position) {
    scale(totals + i * p.total_stride, value_dim, sums[i] == 0 ? 0 : 1 / sums[i]);
    store_row(row_of(p.out, tile.row, head, position), totals + i * p.total_stride, value_dim);
  });
}

// For tiles of up to `size` queries.
void add_scratch(Call& call, Plan& p, int64_t size, int64_t head_dim, int64_t value_dim) {
  p.query_stride = round_up(head_dim, kLanes) + kLanes;
  p.total_stride = round_up(value_dim, kLanes) + kLanes;
  p.queries = call.scratch(size * p.query_stride);
  p.scores = call.scratch(size * kScoreStride);
  p.totals = call.scratch(size * p.total_stride);
  p.max_scores = call.scratch(size);
  p.sums = call.scratch(size);
  p.rows = call.scratch(kSpan * std::max(p.query_stride, p.total_stride));
  p.transposed = call.scratch(p.query_stride * kScoreStride);
  p.bias = call.scratch(kSpan);
}

void plan_dense(Call& call, bool by_token) {
  Plan p{};
  p.q = call.input(floating, {any, any, any, any});
  auto [rows, heads, positions, head_dim] = p.q.shape;
  p.keys = call.input(p.q.dtype, {rows, any, any, head_dim});
  int64_t kv_heads = p.keys.shape[1], length = p.keys.shape[2];
  p.values = call.input(p.q.dtype, {rows, kv_heads, length, any});
  p.scale = call.number();
  p.mask = call.optional(Dtype::any_dtype, {rows, heads, positions, length});
  p.is_causal = call.flag();
  int64_t value_dim = p.values.shape[3];
  accept(heads * kv_heads * head_dim * value_dim > 0 && heads % kv_heads == 0);
  accept(!p.mask || p.mask.dtype == Dtype::flag || is_floating(p.mask.dtype));
  if (by_token) {
    p.out = call.output(p.q.dtype, {rows, positions, heads, value_dim});
    std::swap(p.out.stride[1], p.out.stride[2]);
  } else {
    p.out = call.output(p.q.dtype, {rows, heads, positions, value_dim});
  }
  if (rows * positions == 0) return;

  p.group = heads / kv_heads;
  int64_t queries = p.group * positions, tiles = ceil_div(queries, kTileQueries), size = ceil_div(queries, tiles);
  p.has_few_queries = queries <= kFewQueries;
  add_scratch(call, p, size, head_dim, value_dim);

  call.launch(rows * heads * positions * head_dim * length / 2, [=](const Worker& worker) {
    for (Range run; run = worker.claim(p.q.shape[0] * kv_heads * tiles, 1, 1), run.begin < run.end;)
      for (int64_t i = run.begin; i < run.end; ++i) {
        int64_t first = i % tiles * size;
        attend(p, worker, {i / tiles / kv_heads, i / tiles % kv_heads, first, std::min(size, queries - first)});
      }
  });
}

KERNEL(dense_attention) { plan_dense(call, false); }
KERNEL(attention_by_token) { plan_dense(call, true); }

// Some tokens of a tensor [tokens, heads, dims], as [1, heads, tokens, dims].
Tensor as_row(const Tensor& t, int64_t begin, int64_t end) {
  return {
      t.at(begin), t.dtype, 4, {1, t.shape[1], end - begin, t.shape[2]}, {0, t.stride[1], t.stride[0], t.stride[2]}};
}

// Each row is planned as a dense one. All take the path for many queries, so that a query has the same bits alone.
KERNEL(packed_attention) {
  Tensor q = call.input(floating, {any, any, any});
  const int64_t queries = q.shape[0], heads = q.shape[1], head_dim = q.shape[2];
  Tensor keys = call.input(q.dtype, {any, heads, head_dim});
  const int64_t length = keys.shape[0];
  Tensor values = call.input(q.dtype, {length, heads, head_dim});
  Tensor starts = call.input(Dtype::i64, {any});
  const int64_t rows = starts.shape[0] - 1;
  accept(rows >= 0 && heads * head_dim > 0);
  Tensor spans = call.input(Dtype::i64, {rows, 3});
  Plan plan{};
  plan.scale = call.number();
  plan.group = 1;
  Tensor bias = call.optional(Dtype::f32, {heads, any});
  accept(!bias || bias.shape[1] % 2);
  Tensor out = call.output(q.dtype, {queries, heads * head_dim});
  out = {out.data, out.dtype, 3, {queries, heads, head_dim}, {out.stride[0], head_dim * out.stride[1], out.stride[1]}};
  const int64_t tile_queries = bias ? kTileQueries / 2 : kTileQueries;  // a window hides more spans from a small tile
  add_scratch(call, plan, tile_queries, head_dim, head_dim);

  call.launch(queries * heads * head_dim * (length / std::max<int64_t>(rows, 1)) / 2, [=](const Worker& worker) {
    checked("query_starts", starts.integer(0), 0, 1);
    checked("query_starts", starts.integer(rows), queries, queries + 1);
    for (Range run; run = worker.claim(rows * heads, 1, heads), run.begin < run.end;)
      for (int64_t i = run.begin; i < run.end; ++i) {
        const int64_t row = i / heads, first = checked("query_starts", starts.integer(row), 0, queries + 1);
        const int64_t count = checked("query_starts", starts.integer(row + 1), first, queries + 1) - first;
        const int64_t begin = checked("spans", spans.integer(row, 0), 0, length + 1);
        const int64_t end = checked("spans", spans.integer(row, 1), begin, length + 1);
        Plan p = plan;
        p.q = as_row(q, first, first + count);
        p.out = as_row(out, first, first + count);
        p.keys = as_row(keys, begin, end);
        p.values = as_row(values, begin, end);
        if (bias && count && begin < end) {
          const int64_t reach = bias.shape[1] / 2;
          const int64_t place = checked("spans", spans.integer(row, 2), end - 1 - reach, begin + reach - count + 2);
          p.mask = {bias.at(0, reach + begin - place),
                    Dtype::f32,
                    4,
                    {},
                    {0, bias.stride[0], -bias.stride[1], bias.stride[1]}};
        }
        for (int64_t query = 0; query < count; query += tile_queries)
          attend(p, worker, {0, i % heads, query, std::min(tile_queries, count - query)});
      }
  });
}

}  // namespace
}  // namespace gs
