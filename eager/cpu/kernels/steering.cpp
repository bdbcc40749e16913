#include "vocabulary.h"

namespace gs {
namespace {

KERNEL(steer_logits) {
  Tensor logits = logits_input(call);
  int64_t rows = logits.shape[0], vocab = logits.shape[1];
  Tensor masks = call.input(Dtype::u8, {rows, any}), ids = call.input(Dtype::i64, {rows, any});
  Tensor biases = call.input(Dtype::f32, {rows, ids.shape[1]});
  int64_t bytes = masks.shape[1];
  accept(logits.dtype == Dtype::f32 && (bytes == 0 || 8 * bytes >= vocab));
  Tensor out = call.output(Dtype::f32, {rows, vocab});
  auto values = call.scratch(vocab);

  call.launch(work_in(logits), [=](const Worker& worker) {
    float* x = worker[values];
    for (auto [row, end] = worker.share(rows); row < end; ++row) {
      load_row(x, row_of(logits, row), vocab);
      for (int64_t i = 0; i < ids.shape[1]; ++i)
        if (int64_t id = ids.integer(row, i); id >= 0 && id < vocab) x[id] += read<float>(biases.at(row, i));
      for (int64_t id = 0; bytes && id < vocab; id += kLanes) {
        int32_t bits = read<uint8_t>(masks.at(row, id / 8)) >> id % 8;
        if (kLanes > 8 && id / 8 + 1 < bytes) bits |= read<uint8_t>(masks.at(row, id / 8 + 1)) << 8;
        store(x + id, (((Ints{} + 1) << lane_index()) & bits) != 0 ? load(x + id) : splat(-kInf));
      }
      store_row(row_of(out, row), x, vocab);
    }
  });
}

}  // namespace
}  // namespace gs
