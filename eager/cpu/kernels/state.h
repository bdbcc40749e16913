// The rows' state, as update_state and speculate_verify take it.
#pragma once

#include "runtime/call.h"

namespace gs {

enum Finish : int64_t { kRunning, kEndToken, kStopSequence, kLength, kNoValidToken };  // as in ops/state.py

struct State {
  Tensor history, lengths, computed, query_lens, finish, prompt_lens, max_lengths, end_ids, stops;

  State(Call& call, int64_t rows)
      : history(call.updated(Dtype::i64, {rows, any})),
        lengths(call.updated(Dtype::i64, {rows})),
        computed(call.updated(Dtype::i64, {rows})),
        query_lens(call.updated(Dtype::i64, {rows})),
        finish(call.updated(Dtype::i64, {rows})),
        prompt_lens(call.input(Dtype::i64, {rows})),
        max_lengths(call.input(Dtype::i64, {rows})),
        end_ids(call.input(Dtype::i64, {rows, any})),
        stops(call.input(Dtype::i64, {rows, any, any})) {
    accept(history.shape[1] > 0);
  }

  bool is_live(int64_t row) const { return finish.integer(row) == kRunning && query_lens.integer(row) > 0; }

  // The output's token that lies `back` places before its end, or -1 if it is shorter than that.
  int64_t recent(int64_t row, int64_t back) const {
    int64_t at = lengths.integer(row) - back;
    return at >= std::max<int64_t>(0, prompt_lens.integer(row)) ? history.integer(row, at) : -1;
  }

  // Counts a live row's query as computed. Returns whether that was all of it, so that the token was appended.
  bool advance(int64_t row, int64_t token, bool is_last = false) const {
    int64_t length = checked("lengths", lengths.integer(row), 0, history.shape[1]);
    int64_t done = computed.integer(row) + query_lens.integer(row);
    bool emits = done == length;
    Finish flag = kRunning;
    if (emits) {
      write(history.at(row, length++), token);
      write(lengths.at(row), length);
      bool is_end = false;
      for (int64_t i = 0; i < end_ids.shape[1]; ++i) is_end |= end_ids.integer(row, i) == token;
      flag = token < 0                                       ? kNoValidToken
             : is_end                                        ? kEndToken
             : ends_with_stop(row)                           ? kStopSequence
             : is_last || length >= max_lengths.integer(row) ? kLength
                                                             : kRunning;
    }
    write(computed.at(row), done);
    write(finish.at(row), flag);
    write<int64_t>(query_lens.at(row), flag == kRunning ? length - done : 0);
    return emits;
  }

 private:
  bool ends_with_stop(int64_t row) const {
    for (int64_t stop = 0; stop < stops.shape[1]; ++stop) {
      bool is_real = false, matches = true;
      for (int64_t i = 0; i < stops.shape[2]; ++i)
        if (int64_t id = stops.integer(row, stop, i); id >= 0)
          is_real = true, matches = matches && recent(row, stops.shape[2] - i) == id;
      if (is_real && matches) return true;
    }
    return false;
  }
};

}  // namespace gs
