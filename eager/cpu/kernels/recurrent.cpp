// The recurrent layers. Prefill and decode step the same loop, so a token's bits do not depend on its chunk.
#include "activations.h"
#include "norms.h"
#include "packing.h"
#include "runtime/call.h"
#include "simd/lanes.h"

namespace gs {
namespace {

// The arguments `state_slots` and `query_starts`.
struct Rows {
  Tensor slots, starts;

  explicit Rows(Call& call)
      : slots(call.input(Dtype::i64, {any, 2})), starts(call.input(Dtype::i64, {slots.shape[0] + 1})) {
    accept(count() > 0);
  }

  int64_t count() const { return slots.shape[0]; }
  int64_t source(int64_t row) const { return slots.integer(row, 0); }
  int64_t target(int64_t row) const { return slots.integer(row, 1); }
  Range tokens(int64_t row) const { return {starts.integer(row), starts.integer(row + 1)}; }
  bool continues(int64_t row) const {
    return 0 < row && row < count() && source(row) >= 0 && source(row) == target(row - 1);
  }

  // Checks the indices, and clears the padding tokens' results.
  void begin(const Worker& worker, const Tensor& states, const Tensor& out) const {
    check_query_starts(starts, out.shape[0]);
    for (int64_t i = 0; i < 2 * count(); ++i) checked("state_slots", slots.integer(i / 2, i % 2), -1, states.shape[0]);
    if (int64_t real = starts.integer(count()); worker.thread == 0 && real < out.shape[0])
      std::memset(out.at(real), 0, (out.shape[0] - real) * out.shape[1] * size_of(out.dtype));
  }
};

// A row of a state, or zeros for the slot -1.
void load_state(float* to, int64_t slot, Strided from, int64_t count) {
  if (slot < 0) std::fill_n(to, round_up(count, kLanes), 0.0f);
  else load_row(to, from, count);
}

template <class T>
INLINE Vec rounded(Vec x) {
  if constexpr (std::is_same_v<T, float>) return x;
  else return widen(narrow(x, T{}), T{});
}

struct Conv {
  Tensor x, weight, states, bias, out;
  Rows rows;
  bool gated;
  Scratch<float> taps, ring, biases, values;
};

// Channels [first, first + count) of every row. The last inputs lie in a ring, whose oldest entry is replaced.
void convolve(const Conv& c, const Worker& worker, int64_t first, int64_t count) {
  const int64_t channels = c.weight.shape[0], taps = c.weight.shape[1], stride = round_up(count, kLanes);
  float *weights = worker[c.taps], *ring = worker[c.ring], *bias = worker[c.biases], *y = worker[c.values];
  for (int64_t tap = 0; tap < taps; ++tap)
    load_row(weights + tap * stride, {c.weight.at(first, tap), c.weight.dtype, c.weight.stride[0]}, count);
  load_state(bias, c.bias ? 0 : -1, c.bias ? row_of(c.bias, first) : Strided{}, count);
  for (int64_t row = 0; row < c.rows.count(); ++row) {
    auto [token, end] = c.rows.tokens(row);
    if (token == end) continue;
    int64_t source = c.rows.source(row), target = c.rows.target(row), oldest = 0;
    for (int64_t tap = 0; tap < taps; ++tap)
      load_state(ring + tap * stride, source, row_of(c.states, std::max<int64_t>(source, 0), tap, first), count);
    for (; token < end; ++token) {
      float* newest = ring + std::exchange(oldest, (oldest + 1) % taps) * stride;
      load_row(newest, row_of(c.x, token, first), count);
      if (c.gated) {
        load_row(y, row_of(c.x, token, 2 * channels + first), count);
        with_type(c.x.dtype, [&]<class T>(T) {
          for (int64_t i = 0; i < count; i += kLanes) store(newest + i, rounded<T>(load(newest + i) * load(y + i)));
        });
        load_row(y, row_of(c.x, token, channels + first), count);
      }
      for (int64_t i = 0; i < count; i += kLanes) {
        Vec sum = load(bias + i);
        for (int64_t tap = 0, at = oldest; tap < taps; ++tap, at = at + 1 < taps ? at + 1 : 0)
          sum = fma(load(ring + at * stride + i), load(weights + tap * stride + i), sum);
        store(y + i, c.gated ? sum * load(y + i) : silu(sum));
      }
      store_row(row_of(c.out, token, first), y, count);
    }
    for (int64_t tap = 0; target >= 0 && tap < taps; ++tap)
      store_row(row_of(c.states, target, tap, first), ring + (oldest + tap) % taps * stride, count);
  }
}

KERNEL(causal_conv) {
  constexpr int64_t kRun = 512;  // channels whose ring stays in L1
  constexpr int64_t kLine = 32;  // threads share out channels in multiples of this
  Tensor x = call.input(floating, {any, any}), weight = call.input(x.dtype, {any, any});
  int64_t tokens = x.shape[0], channels = weight.shape[0], taps = weight.shape[1];
  Tensor states = call.updated(x.dtype, {any, taps, channels});
  Rows rows(call);
  Tensor bias = call.optional(x.dtype, {channels});
  bool gated = call.flag();
  accept(states.shape[0] * taps * channels > 0 && x.shape[1] == channels * (gated ? 3 : 1));
  Conv c{.x = x,
         .weight = weight,
         .states = states,
         .bias = bias,
         .out = call.output(x.dtype, {tokens, channels}),
         .rows = rows,
         .gated = gated,
         .taps = call.scratch(taps * kRun),
         .ring = call.scratch(taps * kRun),
         .biases = call.scratch(kRun),
         .values = call.scratch(kRun)};

  call.launch((tokens + 2) * channels * taps, [=](const Worker& worker) {
    rows.begin(worker, states, c.out);
    auto [line, lines] = worker.share(ceil_div(channels, kLine));
    for (int64_t first = line * kLine, end = std::min(lines * kLine, channels); first < end; first += kRun)
      convolve(c, worker, first, std::min(kRun, end - first));
  });
}

// A state's columns do not depend on each other. So a strip of them, which stays in L1, goes through a run of tokens.
constexpr int kStripVectors = 4;
constexpr int64_t kStrip = kStripVectors * kLanes, kRunTokens = 16;

struct Delta {
  Tensor qkv, gates, states, log_rate, step_bias, norm, out;
  Rows rows;
  float eps;
  int64_t heads, key_heads, key_dim, value_dim, key_stride, value_stride;
  Scratch<float> state, keys, values, weights, gate;
};

struct Step {
  float decay, beta;
};

float element(const Tensor& t, int64_t i, int64_t j = 0) {
  float lanes[kLanes];
  load_row(lanes, row_of(t, i, j), 1);
  return lanes[0];
}

void load_l2_normalised(float* to, Strided from, int64_t count, float scale) {
  load_row(to, from, count);
  Vec squares{};
  for (int64_t i = 0; i < count; i += kLanes) squares = fma(load(to + i), load(to + i), squares);
  float factor = scale / std::sqrt(reduce(squares, add) + 1e-6f);
  for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(to + i) * factor);
}

// `v` is the token's values in this strip, and becomes its results.
INLINE void step_strip(float* strip, const float* q, const float* k, float* v, int64_t key_dim, Step step) {
  Vec sums[2][kStripVectors] = {}, change[kStripVectors];
  auto in_pairs = [&](auto visit) {  // two sets of sums hide the latency of a multiply-add
    int64_t i = 0;
    for (; i + 2 <= key_dim; i += 2) visit(i, sums[0]), visit(i + 1, sums[1]);
    if (i < key_dim) visit(i, sums[0]);
  };
  in_pairs([&](int64_t i, Vec* sum) {
    UNROLL for (int j = 0; j < kStripVectors; ++j) sum[j] =
        fma(load(strip + i * kStrip + j * kLanes), splat(k[i]), sum[j]);
  });
  UNROLL for (int j = 0; j < kStripVectors; ++j) {
    change[j] = (load(v + j * kLanes) - (sums[0][j] + sums[1][j]) * step.decay) * step.beta;
    sums[0][j] = sums[1][j] = Vec{};
  }
  in_pairs([&](int64_t i, Vec* sum) {
    Vec key = splat(k[i]), query = splat(q[i]);
    UNROLL for (int j = 0; j < kStripVectors; ++j) {
      Vec entry = fma(change[j], key, load(strip + i * kStrip + j * kLanes) * step.decay);
      store(strip + i * kStrip + j * kLanes, entry);
      sum[j] = fma(entry, query, sum[j]);
    }
  });
  UNROLL for (int j = 0; j < kStripVectors; ++j) store(v + j * kLanes, sums[0][j] + sums[1][j]);
}

// Copies between a slot's [key_dim][value_dim] and the working copy, which is [strip][key_dim][kStrip].
template <bool Stores>
void move_state(const Delta& d, float* state, int64_t slot, int64_t head) {
  const bool is_plain = d.states.is_dense(3) && d.value_dim % kStrip == 0;
  for (int64_t i = 0; i < d.key_dim; ++i)
    for (int64_t column = 0; column < d.value_dim; column += kStrip) {
      float* part = state + column * d.key_dim + i * kStrip;
      Strided place = row_of(d.states, slot, head, i, column);
      int64_t count = std::min(kStrip, d.value_dim - column);
      if (is_plain && Stores) std::memcpy(place.data, part, 4 * kStrip);
      else if (is_plain) std::memcpy(part, place.data, 4 * kStrip);
      else if (Stores) store_row(place, part, count);
      else load_row(part, place, count);
    }
}

void step_head(const Delta& d, const Worker& worker, int64_t row, int64_t head) {
  auto [first, end] = d.rows.tokens(row);
  if (first == end) return;
  float *state = worker[d.state], *keys = worker[d.keys], *values = worker[d.values], *gate = worker[d.gate];
  if (d.rows.source(row) < 0 || d.value_dim % kStrip) std::fill_n(state, d.key_dim * d.value_stride, 0.0f);
  if (d.rows.source(row) >= 0) move_state<false>(d, state, d.rows.source(row), head);
  const int64_t q_column = head / (d.heads / d.key_heads) * d.key_dim, b_column = d.heads * d.value_dim + head;
  const float rate = std::exp(element(d.log_rate, head)), bias = element(d.step_bias, head);
  for (; first < end; first += kRunTokens) {
    const int64_t count = std::min(kRunTokens, end - first);
    Step steps[kRunTokens];
    for (int64_t t = 0, token = first; t < count; ++t, ++token) {
      float *q = keys + 2 * t * d.key_stride, *v = values + t * d.value_stride;
      load_l2_normalised(q, row_of(d.qkv, token, q_column), d.key_dim, 1 / std::sqrt(float(d.key_dim)));
      load_l2_normalised(q + d.key_stride, row_of(d.qkv, token, d.key_heads * d.key_dim + q_column), d.key_dim, 1);
      std::fill(v + d.value_dim, v + d.value_stride, 0.0f);
      load_row(v, row_of(d.qkv, token, 2 * d.key_heads * d.key_dim + head * d.value_dim), d.value_dim);
      float a = element(d.gates, token, b_column + d.heads) + bias;
      steps[t] = {std::exp(-rate * (a > 20 ? a : std::log1p(std::exp(a)))),
                  1 / (1 + std::exp(-element(d.gates, token, b_column)))};
    }
    for (int64_t column = 0; column < d.value_dim; column += kStrip)
      for (int64_t t = 0; t < count; ++t) {
        const float* q = keys + 2 * t * d.key_stride;
        step_strip(state + column * d.key_dim, q, q + d.key_stride, values + t * d.value_stride + column, d.key_dim,
                   steps[t]);
      }
    for (int64_t t = 0; t < count; ++t) {
      float* y = values + t * d.value_stride;
      normalise(y, worker[d.weights], d.value_dim, d.eps);
      load_row(gate, row_of(d.gates, first + t, head * d.value_dim), d.value_dim);
      for (int64_t i = 0; i < d.value_dim; i += kLanes) store(y + i, load(y + i) * silu(load(gate + i)));
      store_row(row_of(d.out, first + t, head * d.value_dim), y, d.value_dim);
    }
  }
  if (d.rows.target(row) >= 0) move_state<true>(d, state, d.rows.target(row), head);
}

KERNEL(gated_delta) {
  Tensor qkv = call.input(floating, {any, any}), gates = call.input(qkv.dtype, {qkv.shape[0], any});
  Tensor states = call.updated(Dtype::f32, {any, any, any, any});
  int64_t tokens = qkv.shape[0], heads = states.shape[1], key_dim = states.shape[2], value_dim = states.shape[3];
  accept(states.shape[0] * heads * key_dim * value_dim > 0 && gates.shape[1] == heads * (value_dim + 2));
  int64_t key_heads = (qkv.shape[1] - heads * value_dim) / (2 * key_dim);
  accept(key_heads > 0 && heads % key_heads == 0 && qkv.shape[1] == 2 * key_heads * key_dim + heads * value_dim);
  Rows rows(call);
  Tensor log_rate = call.input(floating, {heads}), step_bias = call.input(floating, {heads});
  Tensor norm = call.input(floating, {value_dim});
  float eps = call.number();
  int64_t key_stride = round_up(key_dim, kLanes), value_stride = round_up(value_dim, kStrip);
  Delta d{.qkv = qkv,
          .gates = gates,
          .states = states,
          .log_rate = log_rate,
          .step_bias = step_bias,
          .norm = norm,
          .out = call.output(qkv.dtype, {tokens, heads * value_dim}),
          .rows = rows,
          .eps = eps,
          .heads = heads,
          .key_heads = key_heads,
          .key_dim = key_dim,
          .value_dim = value_dim,
          .key_stride = key_stride,
          .value_stride = value_stride,
          .state = call.scratch(key_dim * value_stride),
          .keys = call.scratch(2 * kRunTokens * key_stride),
          .values = call.scratch(kRunTokens * value_stride),
          .weights = call.scratch(value_dim),
          .gate = call.scratch(value_dim)};

  call.launch(tokens * heads * key_dim * value_dim, [=](const Worker& worker) {
    rows.begin(worker, states, d.out);
    load_row(worker[d.weights], row_of(norm), value_dim);
    for (Range run; run = worker.claim(heads * rows.count(), 1, 1), run.begin < run.end;)
      for (int64_t item = run.begin; item < run.end; ++item) {
        int64_t row = item % rows.count();
        if (rows.continues(row)) continue;  // the thread that has the row before takes it too
        do step_head(d, worker, row, item / rows.count());
        while (rows.continues(++row));
      }
  });
}

}  // namespace
}  // namespace gs
