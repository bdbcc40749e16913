#include "elements.h"
#include "runtime/call.h"
#include "simd/exponential.h"
#include "simd/lanes.h"

namespace gs {
namespace {

KERNEL(reduce_rows) {
  Tensor out = call.updated(floating, {any, any, any, any});
  std::string_view kind = call.text();
  Tensor x = call.input(floating, {out.shape[0], out.shape[1], out.shape[2], any});
  int64_t width = x.shape[3];
  bool is_softmax = kind == "softmax", is_mean = kind == "mean";
  accept((is_softmax || is_mean || kind == "sum") && width > 0 && out.shape[3] == (is_softmax ? width : 1));
  auto scratch = call.scratch(width);

  call.launch(rows_of(x) * width / 2, [=](const Worker& worker) {
    float* row = worker[scratch];
    each_row(x, worker.share(rows_of(x)), [&](int64_t i, int64_t j, int64_t k) {
      load_row(row, row_of(x, i, j, k), width);
      if (is_softmax) {
        Vec top = splat(-kInf);
        for (int64_t at = 0; at < width; at += kLanes) top = larger(first(load(row + at), width - at, -kInf), top);
        float max_value = reduce(top, larger);
        for (int64_t at = 0; at < width; at += kLanes)
          store(row + at, first(exp(load(row + at) - max_value), width - at, 0));
      }
      Vec sums{};
      for (int64_t at = 0; at < width; at += kLanes) sums += load(row + at);
      float sum = reduce(sums, add);
      if (is_softmax)
        for (int64_t at = 0; at < width; at += kLanes) store(row + at, load(row + at) / sum);
      else row[0] = is_mean ? sum / width : sum;
      store_row(row_of(out, i, j, k), row, out.shape[3]);
    });
  });
}

KERNEL(take_rows) {
  Tensor out = call.updated(Dtype::any_dtype, {any, any, any, any});
  Tensor table = call.input(out.dtype, {any, out.shape[3]});
  Tensor indices = call.input(Dtype::i64, {out.shape[0], out.shape[1], out.shape[2]});

  call.launch(rows_of(out) * out.shape[3] / 2, [=](const Worker& worker) {
    each_row(out, worker.share(rows_of(out)), [&](int64_t i, int64_t j, int64_t k) {
      int64_t index = checked("indices", indices.integer(i, j, k), 0, table.shape[0]);
      copy_row(row_of(out, i, j, k), row_of(table, index), out.shape[3]);
    });
  });
}

// One thread takes all of the rows, so that the last write to an index wins.
KERNEL(put_rows) {
  Tensor table = call.updated(Dtype::any_dtype, {any, any});
  Tensor indices = call.input(Dtype::i64, {any, any, any});
  Tensor values = call.input(table.dtype, {indices.shape[0], indices.shape[1], indices.shape[2], table.shape[1]});

  call.launch(0, [=](const Worker& worker) {
    each_row(values, {0, worker.thread ? 0 : rows_of(values)}, [&](int64_t i, int64_t j, int64_t k) {
      int64_t index = checked("indices", indices.integer(i, j, k), 0, table.shape[0]);
      copy_row(row_of(table, index), row_of(values, i, j, k), table.shape[1]);
    });
  });
}

}  // namespace
}  // namespace gs
