#include "matmul.h"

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
    Tensor low_rank{memory, Dtype::f32, 3, {tokens, 1, rank}, {4 * rank, 0, 4}};
    launch_matmul(call, {.x = x.unsqueezed(), .out = low_rank, .weights = {{down, {}, rank}}, .parts = 1});
    Tensor columns = y.columns(column, outputs).unsqueezed();
    launch_matmul(
        call, {.x = low_rank, .out = columns, .weights = {{up, {}, outputs}}, .parts = 1, .accumulate_scale = scale});
  });
}

}  // namespace
}  // namespace gs
