enum Finish : i64 { kRunning, kEndToken, kStopSequence, kLength, kNoValidToken };  // as in ops/state.py

// One block a row. Its threads share out the end ids and the stop sequences.
extern "C" __global__ void update_state(View tokens, View history, View lengths, View computed, View query_lens,
                                        View finish, View prompt_lens, View max_lengths, View end_ids, View stops) {
  i64 row = blockIdx.x, token = tokens.integer(row), length = lengths.integer(row), queries = query_lens.integer(row);
  if (finish.integer(row) != kRunning || queries <= 0) return;
  i64 done = computed.integer(row) + queries, output_start = larger(prompt_lens.integer(row), 0LL);
  bool emits = done == length, has_room = length >= 0 && length < history.shape[1];

  bool is_end = false, is_stop = false;
  if (emits && has_room) {
    each(0, end_ids.shape[1], [&](i64 i) { is_end |= end_ids.integer(row, i) == token; });
    each(0, stops.shape[1], [&](i64 stop) {
      bool is_real = false, matches = true;
      for (i64 i = 0, at = length + 1 - stops.shape[2]; at <= length; ++i, ++at)
        if (i64 id = stops.integer(row, stop, i); id >= 0) {
          is_real = true;
          matches = matches && at >= output_start && id == (at == length ? token : history.integer(row, at));
        }
      is_stop |= is_real && matches;
    });
  }
  // These are also the barrier between every thread's reading of the state and the first thread's writing of it.
  is_end = __syncthreads_count(is_end), is_stop = __syncthreads_count(is_stop);
  if (threadIdx.x > 0) return;

  Finish flag = kRunning;
  if (emits) {
    if (has_room) history.integer(row, length++) = token;
    flag = token < 0                                         ? kNoValidToken
           : is_end                                          ? kEndToken
           : is_stop                                         ? kStopSequence
           : !has_room || length >= max_lengths.integer(row) ? kLength
                                                             : kRunning;
  }
  lengths.integer(row) = length, computed.integer(row) = done, finish.integer(row) = flag;
  query_lens.integer(row) = flag == kRunning ? length - done : 0;
}
