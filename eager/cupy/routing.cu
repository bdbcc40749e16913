constexpr int kMaxExperts = 1024;

__device__ inline float nan_last(float x) { return x == x ? x : -infinity(); }

// How many values come before values[index]: larger ones, and equal ones of a lower index.
__device__ inline int rank_of(const float* values, int count, int index) {
  int ahead = 0;
  for (int i = 0; i < count; ++i) ahead += values[i] > values[index] || (values[i] == values[index] && i < index);
  return ahead;
}

// One block a token.
extern "C" __global__ void route_experts(View chosen, View weights, View logits, View bias, i64 is_sigmoid,
                                         i64 normalise, double scale, i64 groups, i64 kept) {
  __shared__ float scores[kMaxExperts], choices[kMaxExperts], by_group[kMaxExperts / 2], picked[kMaxExperts];
  i64 token = blockIdx.x;
  int experts = logits.shape[1], top_k = chosen.shape[1], size = experts / groups;
  float top = -infinity();
  block_for(0, experts, [&](i64 i) { top = larger(top, logits.as_float(token, i)); });
  top = block_max(top);
  double sum = 0;
  block_for(0, experts, [&](i64 i) { sum += exp(double(logits.as_float(token, i)) - top); });
  sum = block_reduce(sum, [](double a, double b) { return a + b; });
  block_for(0, experts, [&](i64 i) {
    double x = logits.as_float(token, i);
    scores[i] = is_sigmoid ? 1 / (1 + exp(-x)) : exp(x - top) / sum;
    choices[i] = nan_last(bias.shape[0] ? scores[i] + bias.as_float(i, 0) : scores[i]);
  });
  __syncthreads();
  if (groups > 1) {
    block_for(0, groups, [&](i64 group) {
      float best = -infinity(), second = best;
      for (int i = group * size; i < (group + 1) * size; ++i)
        second = larger(second, smaller(best, choices[i])), best = larger(best, choices[i]);
      by_group[group] = nan_last(best + second);
    });
    __syncthreads();
    block_for(0, experts, [&](i64 i) {
      if (rank_of(by_group, groups, i / size) >= kept) choices[i] = -infinity();
    });
    __syncthreads();
  }
  block_for(0, experts, [&](i64 i) {
    if (int rank = rank_of(choices, experts, i); rank < top_k)
      chosen.integer(token, rank) = i, picked[rank] = scores[i];
  });
  __syncthreads();
  double total = 0;
  for (int i = 0; normalise && i < top_k; ++i) total += picked[i];
  block_for(0, top_k, [&](i64 i) { weights.real(token, i) = picked[i] / (normalise ? total + 1e-20 : 1) * scale; });
}
