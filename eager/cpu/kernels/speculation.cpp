// speculate_verify. Only the lossy rules read the logits, and they count what beats a draft instead of sorting.
#include "simd/exponential.h"
#include "state.h"
#include "vocabulary.h"

namespace gs {
namespace {

enum Rule { kTarget, kTop1, kTopP, kAll, kNone };  // both enums are as in ops/speculation.py
enum Reasoning : int64_t { kThinking, kEnding, kEnded, kAnswering };
constexpr std::string_view kRules[] = {"target", "top1", "top_p", "all", "none"};

struct RankAndMass {
  int64_t rank;
  double mass;  // of the tokens that beat the draft
};

RankAndMass rank_and_mass(const float* x, int64_t vocab, int64_t draft, float temperature) {
  if (!(x[draft] > -kInf)) return {INT64_MAX, 1};
  float best = maximum(x, vocab);
  int64_t rank = 0;
  double ahead = 0, total = 0;
  for (int64_t i = 0; i < vocab; i += kLanes) {
    Vec score = load(x + i), mass = exp((score - best) / temperature);
    Ints beats = (score > x[draft]) | ((score == x[draft]) & (lane_index() + int32_t(i) < int32_t(draft)));
    rank += std::popcount(lanes_set(beats));
    ahead += reduce(beats ? mass : Vec{}, add);
    total += reduce(mass, add);
  }
  return {rank, ahead / total};
}

int64_t next_reasoning(int64_t status, const State& state, int64_t row, int64_t end_id, int64_t newline_id) {
  auto is = [&](int64_t back, int64_t id) { return id >= 0 && state.recent(row, back) == id; };
  if (status >= kEnded) return kAnswering;
  if (is(4, newline_id) && is(3, end_id) && is(2, newline_id) && is(1, newline_id)) return kEnded;
  if (is(4, end_id) || is(3, end_id) || is(2, end_id) || is(1, end_id)) return kEnding;
  return status == kThinking ? kThinking : kAnswering;
}

KERNEL(speculate_verify) {
  Tensor logits = logits_input(call);
  int64_t places = logits.shape[0], vocab = logits.shape[1];
  Tensor sampled = call.input(Dtype::i64, {places}), starts = call.input(Dtype::i64, {any});
  int64_t rows = starts.shape[0];
  Tensor drafts = call.input(Dtype::i64, {rows, any});
  State state(call, rows);
  Tensor reasoning = call.updated(Dtype::i64, {rows}), reasoning_ids = call.input(Dtype::i64, {rows, 2});
  Tensor temperatures = call.input(Dtype::f32, {rows}), top_p = call.input(Dtype::f32, {rows});
  auto rule = Rule(std::ranges::find(kRules, call.text()) - kRules);
  int64_t window = call.integer(), max_candidates = call.integer(), max_drafts = drafts.shape[1];
  bool one_step_stop = call.flag(), reads_logits = rule == kTop1 || rule == kTopP;
  accept(places > 0 && rule <= kNone && window >= 0 && max_candidates > 0);
  accept(std::max(window, max_candidates) <= 1 << 24);
  Tensor tokens = call.output(Dtype::i64, {rows, max_drafts + 1}), counts = call.output(Dtype::i64, {rows});
  auto values = call.scratch(reads_logits ? vocab : 0);

  auto accepted_in = [=](int64_t row, float* x) {
    int64_t offered = 0, accepted = 0, start = starts.integer(row);
    if (state.computed.integer(row) >= state.prompt_lens.integer(row))
      while (offered < max_drafts && uint64_t(drafts.integer(row, offered)) < uint64_t(vocab)) ++offered;
    if (!reads_logits) {
      while (rule == kTarget && accepted < offered &&
             drafts.integer(row, accepted) == sampled.integer(start + accepted))
        ++accepted;
      return rule == kAll ? offered : accepted;
    }
    bool is_greedy = !(temperatures.real(row) > 0);
    float nucleus = is_greedy || rule == kTop1 ? 0 : top_p.real(row);
    auto rank_and_mass_of = [&](int64_t i) {
      load_scores(x, logits, start + i);
      return rank_and_mass(x, vocab, drafts.integer(row, i), is_greedy ? 1 : temperatures.real(row));
    };
    for (; accepted < offered; ++accepted) {
      auto [rank, mass] = rank_and_mass_of(accepted);
      if (rank == 0 || (rank < max_candidates && (mass < nucleus || nucleus >= 1))) continue;
      bool is_rescued = rule == kTopP && rank == 1 && accepted + window < offered;
      for (int64_t i = 1; is_rescued && i <= window; ++i) is_rescued = rank_and_mass_of(accepted + i).rank == 0;
      return is_rescued ? accepted + window + 1 : accepted;
    }
    return accepted;
  };

  // The checks are a launch of their own, so that an error leaves every row as it was.
  call.launch(rows, [=](const Worker& worker) {
    for (auto [row, end] = worker.share(rows); row < end; ++row) {
      if (!state.is_live(row)) continue;
      int64_t count = 0, capacity = state.history.shape[1];
      while (count < max_drafts && drafts.integer(row, count) >= 0) ++count;
      checked("starts plus the drafts", checked("starts", starts.integer(row), 0, places) + count, 0, places);
      checked("lengths plus the drafts", checked("lengths", state.lengths.integer(row), 0, capacity) + count, 0,
              capacity);
    }
  });
  call.launch(reads_logits ? work_in(logits) : rows, [=](const Worker& worker) {
    for (auto [row, end] = worker.share(rows); row < end; ++row) {
      int64_t accepted = state.is_live(row) ? accepted_in(row, worker[values]) : 0, count = 0;
      for (bool takes_draft = true; takes_draft && state.is_live(row);) {
        int64_t status = reasoning.integer(row);
        takes_draft = count < accepted && status != kEnding;
        int64_t token = takes_draft ? drafts.integer(row, count) : sampled.integer(starts.integer(row) + count);
        if (!state.advance(row, token, one_step_stop)) break;
        write(tokens.at(row, count++), token);
        write(reasoning.at(row),
              next_reasoning(status, state, row, reasoning_ids.integer(row, 0), reasoning_ids.integer(row, 1)));
      }
      write(counts.at(row), count);
      for (; count <= max_drafts; ++count) write<int64_t>(tokens.at(row, count), -1);
    }
  });
}

}  // namespace
}  // namespace gs
