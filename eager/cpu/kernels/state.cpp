#include "state.h"

namespace gs {
namespace {

KERNEL(update_state) {
  Tensor tokens = call.input(Dtype::i64, {any});
  int64_t rows = tokens.shape[0];
  State state(call, rows);

  // The checks are a launch of their own, so that an error leaves every row as it was.
  call.launch(rows, [=](const Worker& worker) {
    for (auto [row, end] = worker.share(rows); row < end; ++row)
      if (state.is_live(row)) checked("lengths", state.lengths.integer(row), 0, state.history.shape[1]);
  });
  call.launch(rows, [=](const Worker& worker) {
    for (auto [row, end] = worker.share(rows); row < end; ++row)
      if (state.is_live(row)) state.advance(row, tokens.integer(row));
  });
}

}  // namespace
}  // namespace gs
