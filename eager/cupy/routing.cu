constexpr int kMostExperts = 1024;

__device__ inline float ordered(float x) { return x == x ? x : -infinity(); }

// How many of the values come before this one: the larger, and the equal of a lower number.
__device__ inline int rank_of(const float* values, int count, int index) {
  int ahead = 0;
  for (int i = 0; i < count; ++i) ahead += values[i] > values[index] || (values[i] == values[index] && i < index);
  return ahead;
}

// One block a token.
extern "C" __global__ void route_experts(View chosen, View weights, View logits, View bias, i64 is_sigmoid,
                                         i64 normalise, double scale, i64 groups, i64 kept) {
  __shared__ float scores[kMostExperts], choices[kMostExperts], by_group[kMostExperts / 2], picked[kMostExperts];
  i64 token = blockIdx.x;
  int experts = logits.shape[1], top_k = chosen.shape[1], size = experts / groups;
  float top = -infinity();
  each(0, experts, [&](i64 i) { top = larger(top, logits.widened(token, i)); });
  top = largest_of(top);
  double sum = 0;
  each(0, experts, [&](i64 i) { sum += exp(double(logits.widened(token, i)) - top); });
  sum = reduce(sum, [](double a, double b) { return a + b; });
  each(0, experts, [&](i64 i) {
    double x = logits.widened(token, i);
    scores[i] = is_sigmoid ? 1 / (1 + exp(-x)) : exp(x - top) / sum;
    choices[i] = ordered(bias.shape[0] ? scores[i] + bias.widened(i, 0) : scores[i]);
  });
  __syncthreads();
  if (groups > 1) {
    each(0, groups, [&](i64 group) {
      float best = -infinity(), second = best;
      for (int i = group * size; i < (group + 1) * size; ++i)
        second = larger(second, smaller(best, choices[i])), best = larger(best, choices[i]);
      by_group[group] = ordered(best + second);
    });
    __syncthreads();
    each(0, experts, [&](i64 i) {
      if (rank_of(by_group, groups, i / size) >= kept) choices[i] = -infinity();
    });
    __syncthreads();
  }
  each(0, experts, [&](i64 i) {
    if (int rank = rank_of(choices, experts, i); rank < top_k)
      chosen.integer(token, rank) = i, picked[rank] = scores[i];
  });
  __syncthreads();
  double total = 0;
  for (int i = 0; normalise && i < top_k; ++i) total += picked[i];
  each(0, top_k, [&](i64 i) { weights.real(token, i) = picked[i] / (normalise ? total + 1e-20 : 1) * scale; });
}
