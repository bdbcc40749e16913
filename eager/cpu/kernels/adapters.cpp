#include "product.h"

namespace gs {
namespace {

KERNEL(add_low_rank) {
  Tensor y = call.updated(floating, {any, any}), x = call.input(floating, {y.shape[0], any});
  int64_t tokens = y.shape[0];
  call.each("LowRank", [&] {
    Tensor down = call.input(floating, {any, x.shape[1]}), up = call.input(down.dtype, {any, down.shape[0]});
    float scale = call.number();
    int64_t column = call.integer(), rank = down.shape[0], outputs = up.shape[0];
    accept(column >= 0 && column <= y.shape[1] - outputs);
    char* memory = reinterpret_cast<char*>(call.buffer(tokens * rank));
    Tensor narrow{memory, Dtype::f32, 3, {tokens, 1, rank}, {4 * rank, 0, 4}};
    launch_product(call, {x.with_middle(), narrow, {{down, {}, rank}}, 1});
    launch_product(call, {narrow, y.columns(column, outputs).with_middle(), {{up, {}, outputs}}, 1, {}, scale});
  });
}

}  // namespace
}  // namespace gs
