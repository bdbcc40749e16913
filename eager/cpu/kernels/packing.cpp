#include "packing.h"

#include "runtime/call.h"

namespace gs {
namespace {

KERNEL(pack_tokens) {
  Tensor history = call.input(Dtype::i64, {any, any});
  int64_t rows = history.shape[0];
  Tensor computed = call.input(Dtype::i64, {rows}), query_lens = call.input(Dtype::i64, {rows});
  Tensor tables = call.input(Dtype::i64, {rows, any});
  int64_t block_size = call.integer(), tokens = call.integer();
  accept(rows > 0 && history.shape[1] > 0 && tables.shape[1] > 0 && block_size > 0 && tokens >= 0);
  Tensor ids = call.output(Dtype::i64, {tokens}), positions = call.output(Dtype::i64, {tokens});
  Tensor slots = call.output(Dtype::i64, {tokens});
  Tensor starts = call.output(Dtype::i64, {rows + 1}), seq_lens = call.output(Dtype::i64, {rows});
  int64_t capacity = std::min(history.shape[1], tables.shape[1] * std::min(block_size, history.shape[1]));

  call.launch(tokens, [=](const Worker& worker) {
    auto [begin, end] = worker.share(tokens);
    auto place = [&, begin = begin, end = end](int64_t from, int64_t to, auto fill) {
      for (int64_t token = std::max(from, begin); token < std::min(to, end); ++token) fill(token);
    };
    int64_t start = 0;
    for (int64_t row = 0; row < rows; ++row) {
      int64_t done = checked("computed", computed.integer(row), 0, capacity + 1);
      int64_t count = checked("query_lens", query_lens.integer(row), 0, capacity + 1);
      checked("computed + query_lens", done + count, 0, capacity + 1);
      checked("the sum of query_lens", start + count, 0, tokens + 1);
      place(start, start + count, [&](int64_t token) {
        int64_t position = done + token - start;
        uint64_t block = tables.integer(row, position / block_size);
        write(ids.at(token), history.integer(row, position));
        write(positions.at(token), position);
        write(slots.at(token), block * block_size + position % block_size);
      });
      start += count;
      if (worker.thread == 0) {
        write(starts.at(row + 1), start);
        write(seq_lens.at(row), done + count);
      }
    }
    if (worker.thread == 0) write<int64_t>(starts.at(0), 0);
    place(start, tokens, [&](int64_t token) {
      write<int64_t>(ids.at(token), 0);
      write<int64_t>(positions.at(token), 0);
      write<int64_t>(slots.at(token), -1);
    });
  });
}

KERNEL(last_tokens) {
  Tensor x = call.input(floating, {any, any}), starts = call.input(Dtype::i64, {any});
  int64_t rows = starts.shape[0] - 1, hidden = x.shape[1];
  accept(rows > 0);
  Tensor out = call.output(x.dtype, {rows, hidden});
  auto values = call.scratch(hidden);

  call.launch(rows * hidden, [=](const Worker& worker) {
    check_query_starts(starts, x.shape[0]);
    for (auto [row, end] = worker.share(rows); row < end; ++row) {
      if (starts.integer(row + 1) == starts.integer(row)) std::fill_n(worker[values], hidden, 0.0f);
      else load_row(worker[values], row_of(x, starts.integer(row + 1) - 1), hidden);
      store_row(row_of(out, row), worker[values], hidden);
    }
  });
}

}  // namespace
}  // namespace gs
