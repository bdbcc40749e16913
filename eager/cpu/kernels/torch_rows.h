// Row-wise ops as torch takes them, on a contiguous tensor of two or three dims. A swapped step then makes no views.
#pragma once

#include "runtime/call.h"

namespace gs {

// The arguments are those of the ops `layer_norm` and `activation`.
void plan_torch_layer_norm(Call& call);
void plan_torch_activation(Call& call);

// The next argument, with its leading dims as one.
struct TorchRows {
  Tensor given, rows;

  explicit TorchRows(Call& call) : given(call.input(floating, any_rank)) {
    accept((given.rank == 2 || given.rank == 3) && given.is_contiguous());
    rows = flattened(given);
    accept(rows.shape[0] * rows.shape[1] > 0);
  }

  Tensor output(Call& call) const {
    auto [first, second, third, _] = given.shape;
    return flattened(given.rank == 2 ? call.output(given.dtype, {first, second})
                                     : call.output(given.dtype, {first, second, third}));
  }

 private:
  static Tensor flattened(const Tensor& t) {
    const int64_t width = t.shape[t.rank - 1], count = t.shape[0] * (t.rank == 3 ? t.shape[1] : 1);
    return {t.data, t.dtype, 2, {count, width}, {width * size_of(t.dtype), size_of(t.dtype)}};
  }
};

}  // namespace gs
