// One block a row, and one more for the places past the last row.
extern "C" __global__ void pack_tokens(View token_ids, View positions, View slots, View starts, View seq_lens,
                                       View history, View computed, View query_lens, View tables, i64 block_size) {
  i64 row = blockIdx.x, rows = history.shape[0], tokens = token_ids.shape[0];
  u64 earlier = 0;
  block_for(0, row, [&](i64 i) { earlier += query_lens.integer(i); });
  i64 start = block_sum(earlier);
  bool is_padding = row == rows;
  i64 first = is_padding ? 0 : computed.integer(row), count = is_padding ? tokens - start : query_lens.integer(row);
  if (threadIdx.x == 0) {
    starts.integer(row) = start;
    if (!is_padding) seq_lens.integer(row) = first + count;
  }
  i64 capacity = is_padding ? 0 : smaller(history.shape[1], tables.shape[1] * block_size);
  block_for(larger(start, 0LL), smaller(start + count, tokens), [&](i64 token) {
    i64 position = first + token - start;
    bool is_real = position >= 0 && position < capacity;
    token_ids.integer(token) = is_real ? history.integer(row, position) : 0;
    positions.integer(token) = is_real ? position : 0;
    slots.integer(token) =
        is_real ? tables.integer(row, position / block_size) * block_size + position % block_size : -1;
  });
}

// One block for each slice of each row.
extern "C" __global__ void last_tokens(View out, View x, View starts) {
  Slice slice(x.shape[1]);
  i64 last = starts.integer(slice.row + 1) - 1;
  bool is_real = last >= larger(starts.integer(slice.row), 0LL) && last < x.shape[0];
  block_for(slice.begin, slice.end, [&](i64 i) {
    if (x.dtype == kFloat32) out.at<unsigned>(slice.row, i) = is_real ? x.at<unsigned>(last, i) : 0;
    else out.at<unsigned short>(slice.row, i) = is_real ? x.at<unsigned short>(last, i) : 0;
  });
}
