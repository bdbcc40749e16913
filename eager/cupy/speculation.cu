enum Rule : i64 { kTarget, kTop1, kTopP, kAll, kNone };  // both enums are as in ops/speculation.py
enum Reasoning : i64 { kThinking, kEnding, kEnded, kAnswering };

struct RankAndMass {
  u64 rank;
  double mass;  // of the tokens that beat the draft
};

// Every thread must call it. Masses are in fixed point, with room for the sum over the largest vocabulary.
__device__ inline RankAndMass rank_and_mass(const View& logits, i64 place, i64 draft, float temperature) {
  float own = logits.as_float(place, draft), best = -infinity();
  if (!(own > -infinity())) return {~0ULL, 1};
  block_for(0, logits.shape[1], [&](i64 i) { best = larger(best, logits.as_float(place, i)); });
  best = block_max(best);
  u64 rank = 0, ahead = 0, total = 0;
  block_for(0, logits.shape[1], [&](i64 i) {
    float score = logits.as_float(place, i), weight = expf((score - best) / temperature);
    u64 mass = weight > 0 ? u64(weight * 0x1p39f) : 0;
    if (score > own || (score == own && i < draft)) {
      ++rank;
      ahead += mass;
    }
    total += mass;
  });
  rank = block_sum(rank);
  ahead = block_sum(ahead);
  total = block_sum(total);
  return {rank, double(ahead) / total};
}

__device__ inline i64 next_reasoning(i64 status, const State& state, i64 row, i64 end_id, i64 newline_id) {
  i64 length = state.lengths.integer(row);
  auto is = [&](i64 back, i64 id) { return id >= 0 && state.output_at(row, length - back) == id; };
  if (status >= kEnded) return kAnswering;
  if (is(4, newline_id) && is(3, end_id) && is(2, newline_id) && is(1, newline_id)) return kEnded;
  if (is(4, end_id) || is(3, end_id) || is(2, end_id) || is(1, end_id)) return kEnding;
  return status == kThinking ? kThinking : kAnswering;
}

// One block a row. All of its threads take the same path.
extern "C" __global__ void __launch_bounds__(512)
    speculate_verify(View tokens, View counts, View logits, View sampled, View starts, View drafts, View history,
                     View lengths, View computed, View query_lens, View finish, View prompt_lens, View max_lengths,
                     View end_ids, View stops, View reasoning, View reasoning_ids, View temperatures, View top_p,
                     i64 rule, i64 window, i64 max_candidates, i64 one_step_stop) {
  State state{history, lengths, computed, query_lens, finish, prompt_lens, max_lengths, end_ids, stops};
  i64 row = blockIdx.x, start = starts.integer(row), offered = 0, accepted = 0, count = 0;
  bool is_active = state.is_live(row) && start >= 0 && start < logits.shape[0];
  if (is_active && computed.integer(row) >= prompt_lens.integer(row))
    while (offered < smaller(drafts.shape[1], logits.shape[0] - 1 - start) &&
           u64(drafts.integer(row, offered)) < u64(logits.shape[1]))
      ++offered;

  if (rule == kTop1 || rule == kTopP) {
    bool is_greedy = !(temperatures.real(row) > 0);
    float nucleus = is_greedy || rule == kTop1 ? 0 : top_p.real(row), divisor = is_greedy ? 1 : temperatures.real(row);
    i64 second = -1;  // the draft that is only second best, once the walk is in its window
    for (i64 i = 0; i < offered; ++i) {
      RankAndMass found = rank_and_mass(logits, start + i, drafts.integer(row, i), divisor);
      bool is_candidate =
          found.rank == 0 || (found.rank < u64(max_candidates) && (found.mass < nucleus || nucleus >= 1));
      if (second < 0 && is_candidate) ++accepted;
      else if (second < 0 && rule == kTopP && found.rank == 1) second = i;
      else if (second < 0 || found.rank != 0) break;
      if (second >= 0 && i == second + window) accepted = offered = i + 1;
    }
  }
  while (rule == kTarget && accepted < offered && drafts.integer(row, accepted) == sampled.integer(start + accepted))
    ++accepted;
  if (rule == kAll) accepted = offered;

  while (is_active) {
    i64 status = reasoning.integer(row);
    bool takes = count < accepted && status != kEnding;
    i64 token = takes ? drafts.integer(row, count) : sampled.integer(start + count);
    if (!state.advance(row, token, one_step_stop)) break;
    if (threadIdx.x == 0) {
      tokens.integer(row, count) = token;
      reasoning.integer(row) =
          next_reasoning(status, state, row, reasoning_ids.integer(row, 0), reasoning_ids.integer(row, 1));
    }
    __syncthreads();
    ++count;
    is_active = takes && state.is_live(row);
  }
  if (threadIdx.x == 0) counts.integer(row) = count;
  block_for(count, tokens.shape[1], [&](i64 i) { tokens.integer(row, i) = -1; });
}
