// The one matmul behind plain, routed and quantised linear layers.
#pragma once

#include "runtime/call.h"

namespace gs {

struct Weight {
  Tensor matrix, bias;  // [outputs, inputs], or a quantised weight's codes
  int64_t outputs;
  Tensor scales = {};  // if it is quantised
  Tensor steps = {}, order = {}, levels = {};
  int64_t span = 0;  // 0 unless it is quantised in the affine form

  bool is_mxfp4() const { return scales && scales.dtype == Dtype::u8; }
  int64_t bits() const { return matrix.shape[2]; }
  int middle() const { return levels ? 128 : 1 << (bits() - 1); }  // of the codes, as they are multiplied
};

// A place is one (token, chosen expert) pair, and has a row of x and of out. A plain layer has one choice and one
// expert.
struct Matmul {
  Tensor x, out;                // [tokens, choices, width]
  std::vector<Weight> weights;  // [expert][part]; an expert's parts lie side by side in out
  int64_t parts;
  Tensor experts = {};   // [tokens, choices]; without it, choice i takes expert i
  bool is_bulk = false;  // its sums may have the order of bulk_matmul.cpp

  int64_t depth() const { return x.shape[2]; }
  Strided row(const Tensor& t, int64_t place, int64_t column = 0) const {
    return out.shape[1] == 1 ? row_of(t, place, 0, column)
                             : row_of(t, place / out.shape[1], place % out.shape[1], column);
  }
};

void launch_matmul(Call& call, Matmul matmul);

// Reads the fields of one Dense, which is not a stack.
Weight dense_weight(Call& call, const Tensor& x);
// Reads the next argument, a list of Dense. Each stack gives all of its matrices.
std::vector<Weight> dense_weights(Call& call, const Tensor& x, bool stacked);

// Both read the arguments that follow the weights, make the output and launch.
void plan_linear_layer(Call& call, const Tensor& x, std::vector<Weight> weights, bool is_bulk = false);
void plan_routed_layer(Call& call, Tensor x, const std::vector<Weight>& weights);

// `linear` as torch takes it. The arguments are x's rank, the most tokens to accept, x, a matrix and a bias.
void plan_torch_linear(Call& call);

}  // namespace gs
