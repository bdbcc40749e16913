// Each block reads a row's whole history, and counts in shared memory the tokens that fall in its slice.
extern "C" __global__ void apply_penalties(View out, View logits, View history, View lengths, View prompt_lens,
                                           View repetitions, View frequencies, View presences, View banned, View until,
                                           View allowed) {
  constexpr unsigned kInPrompt = 1u << 29, kAllowed = 1u << 30, kBanned = 1u << 31;  // the lower bits count the output
  __shared__ unsigned counts_and_flags[kSlice];
  Slice slice(logits.shape[1]);
  i64 row = slice.row, length = lengths.integer(row), prompt = prompt_lens.integer(row);
  float repetition = repetitions.real(row), frequency = frequencies.real(row), presence = presences.real(row);
  auto is_in_slice = [&](i64 id) { return id >= slice.begin && id < slice.end; };

  block_for(0, slice.end - slice.begin, [&](i64 i) { counts_and_flags[i] = 0; });
  __syncthreads();
  if (repetition != 1 || frequency != 0 || presence != 0)
    block_for(0, smaller(length, history.shape[1]), [&](i64 i) {
      if (i64 id = history.integer(row, i); is_in_slice(id))
        i < prompt ? atomicOr(&counts_and_flags[id - slice.begin], kInPrompt)
                   : atomicAdd(&counts_and_flags[id - slice.begin], 1u);
    });
  block_for(0, banned.shape[1], [&](i64 i) {
    if (i64 id = banned.integer(row, i); is_in_slice(id) && length - prompt < until.integer(row, i))
      atomicOr(&counts_and_flags[id - slice.begin], kBanned);
  });
  bool is_limited = false;
  block_for(0, allowed.shape[1], [&](i64 i) {
    i64 id = allowed.integer(row, i);
    is_limited |= id >= 0 && id < logits.shape[1];
    if (is_in_slice(id)) atomicOr(&counts_and_flags[id - slice.begin], kAllowed);
  });
  is_limited = __syncthreads_count(is_limited);
  block_for(slice.begin, slice.end, [&](i64 id) {
    unsigned entry = counts_and_flags[id - slice.begin], count = entry % kInPrompt;
    float x = logits.as_float(row, id);
    if (entry % kAllowed) x = x < 0 ? x * repetition : x / repetition;
    if (count) x = x - count * frequency - presence;
    out.real(row, id) = entry & kBanned || (is_limited && !(entry & kAllowed)) ? -infinity() : x;
  });
}
