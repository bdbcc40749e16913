// One block a row.
extern "C" __global__ void update_state(View tokens, View history, View lengths, View computed, View query_lens,
                                        View finish, View prompt_lens, View max_lengths, View end_ids, View stops) {
  State state{history, lengths, computed, query_lens, finish, prompt_lens, max_lengths, end_ids, stops};
  if (state.is_live(blockIdx.x)) state.advance(blockIdx.x, tokens.integer(blockIdx.x), false);
}
