#include "runtime/call.h"

namespace gs {
namespace {

KERNEL(embedding) {
  Tensor ids = call.input(Dtype::i64, {any}), table = call.input(floating, {any, any});
  int64_t tokens = ids.shape[0], hidden = table.shape[1];
  Tensor positions = call.optional(Dtype::i64, {tokens}), position_table = call.optional(table.dtype, {any, hidden});
  accept(bool(positions) == bool(position_table));
  Tensor out = call.output(Dtype::f32, {tokens, hidden});
  auto token_row = call.scratch(hidden), position_row = call.scratch(hidden);

  call.launch(tokens * hidden, [=](const Worker& worker) {
    float *x = worker[token_row], *p = worker[position_row];
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      load_row(x, row_of(table, checked("token_ids", ids.integer(token), 0, table.shape[0])), hidden);
      if (positions) {
        int64_t position = checked("positions", positions.integer(token), 0, position_table.shape[0]);
        load_row(p, row_of(position_table, position), hidden);
        for (int64_t i = 0; i < hidden; i += kLanes) store(x + i, load(x + i) + load(p + i));
      }
      store_row(row_of(out, token), x, hidden);
    }
  });
}

KERNEL(replace_token) {
  Tensor ids = call.input(Dtype::i64, {any});
  int64_t old = call.integer(), replacement = call.integer();
  Tensor out = call.output(Dtype::i64, {ids.shape[0]});

  call.launch(ids.shape[0], [=](const Worker& worker) {
    for (auto [i, end] = worker.share(ids.shape[0]); i < end; ++i)
      write(out.at(i), ids.integer(i) == old ? replacement : ids.integer(i));
  });
}

}  // namespace
}  // namespace gs
