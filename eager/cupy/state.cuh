enum Finish : i64 { kRunning, kEndToken, kStopSequence, kLength, kNoValidToken };  // as in ops/state.py

// The rows' state, for kernels that give a block to each row.
struct State {
  const View &history, &lengths, &computed, &query_lens, &finish, &prompt_lens, &max_lengths, &end_ids, &stops;

  __device__ bool is_live(i64 row) const { return finish.integer(row) == kRunning && query_lens.integer(row) > 0; }

  // The token at this place of the history, or -1 if that is not in the output.
  __device__ i64 output_at(i64 row, i64 at) const {
    return at >= larger(prompt_lens.integer(row), 0LL) && at < history.shape[1] ? history.integer(row, at) : -1;
  }

  // Counts a live row's query as computed. Returns whether that was all of it, so that the token was appended.
  // Every thread must call it: they share out the end ids and the stop sequences, and the first one writes.
  __device__ bool advance(i64 row, i64 token, bool is_last) const {
    i64 length = lengths.integer(row), now_computed = computed.integer(row) + query_lens.integer(row);
    bool emits = now_computed == length, has_space = length >= 0 && length < history.shape[1];
    bool is_end = false, is_stop = false;
    if (emits && has_space) {
      i64 newest = length >= prompt_lens.integer(row) ? token : -1;
      block_for(0, end_ids.shape[1], [&](i64 i) { is_end |= end_ids.integer(row, i) == token; });
      block_for(0, stops.shape[1], [&](i64 stop) {
        bool is_real = false, matches = true;
        for (i64 i = 0, at = length + 1 - stops.shape[2]; at <= length; ++i, ++at)
          if (i64 id = stops.integer(row, stop, i); id >= 0)
            is_real = true, matches = matches && id == (at == length ? newest : output_at(row, at));
        is_stop |= is_real && matches;
      });
    }
    // These are also the barrier between every thread's reading of the state and the first thread's writing of it.
    is_end = __syncthreads_count(is_end);
    is_stop = __syncthreads_count(is_stop);
    if (threadIdx.x > 0) return emits;

    Finish flag = kRunning;
    if (emits) {
      if (has_space) history.integer(row, length++) = token;
      flag = token < 0                                                     ? kNoValidToken
             : is_end                                                      ? kEndToken
             : is_stop                                                     ? kStopSequence
             : is_last || !has_space || length >= max_lengths.integer(row) ? kLength
                                                                           : kRunning;
    }
    lengths.integer(row) = length;
    computed.integer(row) = now_computed;
    finish.integer(row) = flag;
    query_lens.integer(row) = flag == kRunning ? length - now_computed : 0;
    return emits;
  }
};
