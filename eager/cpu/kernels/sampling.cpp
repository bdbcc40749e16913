// filter_logits and the draws. Nothing is sorted: top-k and top-p are thresholds, found by bisection among
// the few tokens that a cheap bound leaves as candidates.
#include <cmath>

#include "simd/exponential.h"
#include "vocabulary.h"

namespace gs {
namespace {

// Maps floats to integers of the same order, and back.
int32_t sort_key(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

struct Candidates {
  float *scores, *masses;
  int64_t count = 0;

  void collect(const float* x, int64_t vocab, float floor) {
    floor = std::max(floor, std::numeric_limits<float>::lowest());
    count = 0;
    each_passing(
        vocab, [&](int64_t i) { return load(x + i) >= floor; }, [&](int64_t i) { scores[count++] = x[i]; });
    store(scores + count, splat(-kInf));
  }

  double mass_from(float threshold) const {
    return sum_of(count, [&](int64_t i) { return load(scores + i) >= threshold ? load(masses + i) : Vec{}; });
  }

  // The highest threshold in [floor, best] that keeps at least `mass`, or floor if none does.
  float threshold_keeping(double mass, float floor, float best) const {
    auto as_float = [](int64_t rank) { return std::bit_cast<float>(sort_key(int32_t(rank))); };
    int64_t low = sort_key(std::bit_cast<int32_t>(floor)), high = sort_key(std::bit_cast<int32_t>(best));
    while (low < high) {
      int64_t middle = high - (high - low) / 2;
      if (mass_from(as_float(middle)) >= mass) low = middle;
      else high = middle - 1;
    }
    return as_float(low);
  }
};

float top_k_threshold(const float* x, int64_t vocab, float best, int64_t k, Candidates candidates) {
  // Each of k segments has a token as good as the lowest of their maxima.
  int64_t segment = vocab / k / kLanes * kLanes;
  float floor = segment ? best : -kInf;
  for (int64_t i = 0; segment && i < k; ++i) floor = std::min(floor, maximum(x + i * segment, segment));
  candidates.collect(x, vocab, floor);
  std::fill_n(candidates.masses, round_up(candidates.count, kLanes), 1.0f);
  return candidates.threshold_keeping(k, floor, best);
}

float top_p_threshold(const float* x, int64_t vocab, float best, float floor, double p, Candidates candidates) {
  if (p <= 0) return best;
  for (int64_t i = 0; i < vocab; i += kLanes) store(candidates.masses + i, exp(load(x + i) - best));
  double total = Candidates{const_cast<float*>(x), candidates.masses, vocab}.mass_from(floor);
  // Tokens below this cannot together hold the 1 - p that is dropped, so all of them are.
  floor = std::max(floor, std::min(best, std::nextafter(float(best + std::log((1 - p) * total / vocab / 2)), -kInf)));
  candidates.collect(x, vocab, floor);
  for (int64_t i = 0; i < candidates.count; i += kLanes)
    store(candidates.masses + i, exp(load(candidates.scores + i) - best));
  return candidates.threshold_keeping(p * total, floor, best);
}

KERNEL(filter_logits) {
  Tensor logits = logits_input(call);
  int64_t rows = logits.shape[0], vocab = logits.shape[1];
  Tensor temperatures = call.input(Dtype::f32, {rows}), top_k = call.input(Dtype::i64, {rows});
  Tensor top_p = call.input(Dtype::f32, {rows}), min_p = call.input(Dtype::f32, {rows});
  Tensor out = call.output(Dtype::f32, {rows, vocab});
  auto values = call.scratch(vocab), scores = call.scratch(vocab), masses = call.scratch(vocab);

  call.launch(work_in(logits), [=](const Worker& worker) {
    float* x = worker[values];
    Candidates candidates{worker[scores], worker[masses]};
    for (auto [row, end] = worker.share(rows); row < end; ++row) {
      load_scores(x, logits, row);
      float temperature = temperatures.real(row), best = NAN;
      if (temperature > 0) {
        for (int64_t i = 0; i < vocab; i += kLanes) store(x + i, first(load(x + i) / temperature, vocab - i, -kInf));
        best = maximum(x, vocab);
      }
      if (std::isfinite(best)) {
        int64_t k = top_k.integer(row);
        float threshold = k > 0 && k < vocab ? top_k_threshold(x, vocab, best, k, candidates) : -kInf;
        if (top_p.real(row) < 1) threshold = top_p_threshold(x, vocab, best, threshold, top_p.real(row), candidates);
        float gap = min_p.real(row) > 0 ? std::log(std::min(min_p.real(row), 1.0f)) : -kInf;
        for (int64_t i = 0; i < vocab; i += kLanes) {
          Vec score = load(x + i);
          store(x + i, ((score < threshold) | (score - best < gap)) ? splat(-kInf) : score);
        }
      }
      store_row(row_of(out, row), x, vocab);
    }
  });
}

template <class Word>
INLINE Word mix(Word x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}

int64_t first_maximum(const float* x, float best) {
  for (int64_t i = 0;; i += kLanes)
    if (uint32_t lanes = lanes_set((load(x + i) == best) | (load(x + i) != load(x + i))))
      return i + std::countr_zero(lanes);
}

struct Draw {
  int64_t token;
  double score;  // with its noise
};

// The noise is at most -log of its uniform number, which the exponent bounds. So only the few tokens whose
// bound beats the best so far need their two logarithms.
Draw gumbel_max(const float* x, int64_t vocab, float best, uint64_t seed, uint32_t position) {
  uint32_t low = seed, high = seed >> 32;
  uint32_t key = mix(low ^ mix(high ^ mix(position))), salt = mix(high + mix(low + position + 1));
  auto noisy = [&](int64_t token) {
    double uniform = (mix(mix(uint32_t(token) ^ key) + salt) + 0.5) * 0x1p-32;
    return double(x[token]) - best - std::log(-std::log1p(-uniform));
  };
  int64_t winner = first_maximum(x, best);
  double winning_score = noisy(winner);
  each_passing(
      vocab,
      [&](int64_t i) {
        Bits bits = mix(mix(((Bits)lane_index() + uint32_t(i)) ^ key) + salt);
        Ints exponent = (Ints)(__builtin_convertvector((Ints)(bits >> 1), Vec) + 0.25f) >> 23;
        Vec bound = __builtin_convertvector(127 + 31 - exponent, Vec) * 0.693148f + 0.01f;
        return load(x + i) - best + bound >= float(winning_score);
      },
      [&](int64_t token) {
        if (double score = noisy(token); score > winning_score) winning_score = score, winner = token;
      });
  return {winner, winning_score + best};
}

// From one row's scores. A sampled row with no finite maximum gives -1.
Draw draw(const float* x, int64_t vocab, float temperature, uint64_t seed, uint32_t position) {
  float best = maximum(x, vocab);
  if (!(temperature > 0)) return {first_maximum(x, best), best};
  return std::isfinite(best) ? gumbel_max(x, vocab, best, seed, position) : Draw{-1, best};
}

constexpr double kMaxMargin = 16;  // as in ops/sampling.py

void plan_draws(Call& call, bool with_margins) {
  Tensor scores = logits_input(call);
  int64_t rows = scores.shape[0], vocab = scores.shape[1];
  Tensor temperatures = call.input(Dtype::f32, {rows});
  Tensor seeds = call.input(Dtype::i64, {rows}), positions = call.input(Dtype::i64, {rows});
  Tensor tokens = call.output(Dtype::i64, {rows}), margins = with_margins ? call.output(Dtype::f32, {rows}) : Tensor{};
  auto values = call.scratch(vocab);

  call.launch(work_in(scores), [=](const Worker& worker) {
    float* x = worker[values];
    for (auto [row, end] = worker.share(rows); row < end; ++row) {
      load_scores(x, scores, row);
      Draw winner = draw(x, vocab, temperatures.real(row), seeds.integer(row), positions.integer(row));
      write(tokens.at(row), winner.token);
      if (!with_margins) continue;
      double margin = 0;
      if (std::isfinite(winner.score)) {
        x[winner.token] = -kInf;
        Draw runner_up = draw(x, vocab, temperatures.real(row), seeds.integer(row), positions.integer(row));
        margin = std::min(winner.score - runner_up.score, kMaxMargin);
      }
      write(margins.at(row), float(margin));
    }
  });
}

KERNEL(sample_tokens) { plan_draws(call, false); }
KERNEL(sample_with_margins) { plan_draws(call, true); }

}  // namespace
}  // namespace gs
