#include "call.h"

namespace gs {
namespace {

enum Finish : int64_t { kRunning, kEndToken, kStopSequence, kLength, kNoValidToken };  // as in ops/state.py

bool ends_with_stop(const Tensor& history, const Tensor& stops, int64_t row, int64_t output_start, int64_t length) {
  for (int64_t stop = 0; stop < stops.shape[1]; ++stop) {
    bool is_real = false, matches = true;
    for (int64_t i = 0, at = length - stops.shape[2]; i < stops.shape[2]; ++i, ++at)
      if (int64_t id = stops.integer(row, stop, i); id >= 0) {
        is_real = true;
        matches = matches && at >= output_start && history.integer(row, at) == id;
      }
    if (is_real && matches) return true;
  }
  return false;
}

KERNEL(update_state) {
  Tensor tokens = call.input(Dtype::i64, {any});
  int64_t rows = tokens.shape[0];
  Tensor history = call.updated(Dtype::i64, {rows, any});
  Tensor lengths = call.updated(Dtype::i64, {rows}), computed = call.updated(Dtype::i64, {rows});
  Tensor query_lens = call.updated(Dtype::i64, {rows}), finish = call.updated(Dtype::i64, {rows});
  Tensor prompt_lens = call.input(Dtype::i64, {rows}), max_lengths = call.input(Dtype::i64, {rows});
  Tensor end_ids = call.input(Dtype::i64, {rows, any}), stops = call.input(Dtype::i64, {rows, any, any});
  accept(history.shape[1] > 0);
  auto is_live = [=](int64_t row) { return finish.integer(row) == kRunning && query_lens.integer(row) > 0; };

  // Checked apart, so that an error leaves every row as it was.
  call.launch(rows, [=](const Worker& worker) {
    for (auto [row, end] = worker.share(rows); row < end; ++row)
      if (is_live(row)) checked("lengths", lengths.integer(row), 0, history.shape[1]);
  });
  call.launch(rows, [=](const Worker& worker) {
    for (auto [row, end] = worker.share(rows); row < end; ++row) {
      if (!is_live(row)) continue;
      int64_t length = checked("lengths", lengths.integer(row), 0, history.shape[1]), token = tokens.integer(row);
      int64_t done = computed.integer(row) + query_lens.integer(row);
      Finish flag = kRunning;
      if (done == length) {
        write(history.at(row, length++), token);
        bool is_end = false;
        for (int64_t i = 0; i < end_ids.shape[1]; ++i) is_end |= end_ids.integer(row, i) == token;
        int64_t output_start = std::max<int64_t>(0, prompt_lens.integer(row));
        flag = token < 0                                                   ? kNoValidToken
               : is_end                                                    ? kEndToken
               : ends_with_stop(history, stops, row, output_start, length) ? kStopSequence
               : length >= max_lengths.integer(row)                        ? kLength
                                                                           : kRunning;
      }
      write(lengths.at(row), length), write(computed.at(row), done), write(finish.at(row), flag);
      write<int64_t>(query_lens.at(row), flag == kRunning ? length - done : 0);
    }
  });
}

}  // namespace
}  // namespace gs
