// Each block reads a row's whole history, and tallies in shared memory the tokens that fall in its slice.
extern "C" __global__ void apply_penalties(View out, View logits, View history, View lengths, View prompt_lens,
                                           View repetitions, View frequencies, View presences, View banned, View until,
                                           View allowed) {
  constexpr unsigned kInPrompt = 1u << 29, kAllowed = 1u << 30, kBanned = 1u << 31;  // the lower bits count the output
  __shared__ unsigned tallies[kSlice];
  Slice slice(logits.shape[1]);
  i64 row = slice.row, length = lengths.integer(row), prompt = prompt_lens.integer(row);
  float repetition = repetitions.real(row), frequency = frequencies.real(row), presence = presences.real(row);
  auto is_mine = [&](i64 id) { return id >= slice.begin && id < slice.end; };

  each(0, slice.end - slice.begin, [&](i64 i) { tallies[i] = 0; });
  __syncthreads();
  if (repetition != 1 || frequency != 0 || presence != 0)
    each(0, smaller(length, history.shape[1]), [&](i64 i) {
      if (i64 id = history.integer(row, i); is_mine(id))
        i < prompt ? atomicOr(&tallies[id - slice.begin], kInPrompt) : atomicAdd(&tallies[id - slice.begin], 1u);
    });
  each(0, banned.shape[1], [&](i64 i) {
    if (i64 id = banned.integer(row, i); is_mine(id) && length - prompt < until.integer(row, i))
      atomicOr(&tallies[id - slice.begin], kBanned);
  });
  bool is_limited = false;
  each(0, allowed.shape[1], [&](i64 i) {
    i64 id = allowed.integer(row, i);
    is_limited |= id >= 0 && id < logits.shape[1];
    if (is_mine(id)) atomicOr(&tallies[id - slice.begin], kAllowed);
  });
  is_limited = __syncthreads_count(is_limited);
  each(slice.begin, slice.end, [&](i64 id) {
    unsigned tally = tallies[id - slice.begin], count = tally % kInPrompt;
    float x = logits.widened(row, id);
    if (tally % kAllowed) x = x < 0 ? x * repetition : x / repetition;
    if (count) x = x - count * frequency - presence;
    out.real(row, id) = tally & kBanned || (is_limited && !(tally & kAllowed)) ? -infinity() : x;
  });
}
