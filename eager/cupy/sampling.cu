// Nothing is sorted: top-k and top-p are thresholds, found by bisection among the few tokens that a cheap bound
// leaves as candidates.

// Maps floats to integers of the same order. Both zeros are one number, and NaN is above all others.
__device__ inline unsigned rank_of(float x) {
  unsigned bits = __float_as_uint(x == 0 ? 0.0f : x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float value_of(unsigned rank) { return __uint_as_float(rank >> 31 ? rank ^ 1u << 31 : ~rank); }

__device__ inline bool is_finite(float x) { return x > -infinity() && x < infinity(); }

// The highest rank in [low, high] that passes, or low if none does. Every thread must call it.
template <class Passes>
__device__ unsigned highest(unsigned low, unsigned high, Passes passes) {
  while (low < high) {
    unsigned middle = high - (high - low) / 2;
    if (passes(middle)) low = middle;
    else high = middle - 1;
  }
  return low;
}

// The highest edge from `floor` up at which the row's tokens weigh at least `needed`, or floor if none does.
template <class Weigh>
__device__ unsigned edge_keeping(const float* x, i64 vocab, unsigned floor, unsigned best, u64 needed,
                                 unsigned* candidates, Weigh weigh) {
  __shared__ unsigned count;
  __syncthreads();
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  each(0, vocab, [&](i64 i) {
    if (unsigned rank = rank_of(x[i]); rank >= floor && x[i] > -infinity()) candidates[atomicAdd(&count, 1u)] = rank;
  });
  __syncthreads();
  return highest(floor, best, [&](unsigned edge) {
    u64 weight = 0;
    each(0, count, [&](i64 i) { weight += candidates[i] >= edge ? weigh(candidates[i]) : 0; });
    return total_of(weight) >= needed;
  });
}

// One block for each slice of each row.
extern "C" __global__ void divide_logits(View out, View logits, View temperatures) {
  Slice slice(logits.shape[1]);
  float temperature = temperatures.real(slice.row), divisor = temperature > 0 ? temperature : 1;
  each(slice.begin, slice.end, [&](i64 i) { out.real(slice.row, i) = logits.widened(slice.row, i) / divisor; });
}

// One block a row, in place. `spare` is as large as `scores`, and both are contiguous.
extern "C" __global__ void __launch_bounds__(1024)
    truncate_scores(View scores, View spare, View temperatures, View top_k, View top_p, View min_p) {
  i64 row = blockIdx.x, vocab = scores.shape[1], k = top_k.integer(row);
  float p = top_p.real(row), least = min_p.real(row);
  bool has_k = k > 0 && k < vocab;
  if (!(temperatures.real(row) > 0) || !(has_k || p < 1 || least > 0)) return;
  float* x = &scores.real(row);
  unsigned* candidates = &spare.at<unsigned>(row);

  unsigned edge = rank_of(-infinity()), my_best = edge;
  each(0, vocab, [&](i64 i) { my_best = larger(my_best, rank_of(x[i])); });
  unsigned top = largest_of(my_best);
  float best = value_of(top);
  if (!is_finite(best)) return;

  if (has_k) {
    // If k threads each hold a token this good, the k-th best is no worse.
    unsigned floor = highest(edge, top, [&](unsigned rank) { return __syncthreads_count(my_best >= rank) >= k; });
    edge = edge_keeping(x, vocab, floor, top, k, candidates, [](unsigned) { return 1ULL; });
  }
  if (p < 1) {
    // In fixed point, with room for the sum over the largest vocabulary, 2^24.
    auto mass_of = [&](unsigned rank) { return u64(expf(value_of(rank) - best) * 0x1p39f); };
    u64 mine = 0;
    each(0, vocab, [&](i64 i) { mine += rank_of(x[i]) >= edge ? mass_of(rank_of(x[i])) : 0; });
    double total = total_of(mine), share = larger(p, 0.0f);
    // Tokens below this cannot together hold the 1 - p that is dropped, so all of them are.
    unsigned floor = rank_of(float(best + log((1 - share) * total * 0x1p-39 / vocab / 2))) - 1;
    edge =
        edge_keeping(x, vocab, larger(edge, smaller(floor, top)), top, u64(ceil(share * total)), candidates, mass_of);
  }
  float gap = least > 0 ? logf(smaller(least, 1.0f)) : -infinity();
  each(0, vocab, [&](i64 i) {
    if (rank_of(x[i]) < edge || x[i] - best < gap) x[i] = -infinity();
  });
}

__device__ inline unsigned mix(unsigned x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}

// One row's draw among some of its tokens. Every thread of the block takes part.
struct Draw {
  const View& scores;
  i64 row;
  unsigned key, salt;

  __device__ Draw(const View& scores, i64 row, u64 seed, unsigned position) : scores(scores), row(row) {
    unsigned low = seed, high = seed >> 32;
    key = mix(low ^ mix(high ^ mix(position)));
    salt = mix(high + mix(low + position + 1));
  }

  // Of token(i) for i in [begin, end), the first with the highest score.
  template <class Token>
  __device__ i64 best_of(i64 begin, i64 end, Token token) const {
    u64 mine = 0;
    each(begin, end,
         [&](i64 i) { mine = larger(mine, u64(rank_of(scores.widened(row, token(i)))) << 32 | ~unsigned(token(i))); });
    return ~unsigned(largest_of(mine));
  }

  // The first with the highest score plus noise. `best` is the highest score, and is finite.
  template <class Token>
  __device__ i64 drawn_of(i64 begin, i64 end, Token token, double best) const {
    constexpr double kNoiseRange = 26.1;  // from -3.2 to 22.9, so a token further behind cannot win
    double lead = -infinity();
    unsigned leader = ~0u;
    for (i64 i = begin + threadIdx.x; i < end; i += blockDim.x)
      if (double behind = scores.widened(row, token(i)) - best; behind > -kNoiseRange) {
        double uniform = (mix(mix(unsigned(token(i)) ^ key) + salt) + 0.5) * 0x1p-32;
        if (double noisy = behind - log(-log1p(-uniform)); noisy > lead) lead = noisy, leader = token(i);
      }
    return ~largest_of(lead == largest_of(lead) ? ~leader : 0u);
  }
};

// One block for each slice of each row. It nominates its best token and its drawn one, in [rows, slices, 2].
extern "C" __global__ void nominate_tokens(View nominees, View scores, View temperatures, View seeds, View positions) {
  Slice slice(scores.shape[1]);
  Draw draw(scores, slice.row, seeds.integer(slice.row), positions.integer(slice.row));
  auto itself = [](i64 i) { return i; };
  i64 top = draw.best_of(slice.begin, slice.end, itself), drawn = top;
  if (float best = scores.widened(slice.row, top); temperatures.real(slice.row) > 0 && is_finite(best))
    drawn = draw.drawn_of(slice.begin, slice.end, itself, best);
  if (threadIdx.x == 0)
    nominees.integer(slice.row, blockIdx.y, 0) = top, nominees.integer(slice.row, blockIdx.y, 1) = drawn;
}

// One block a row.
extern "C" __global__ void elect_tokens(View out, View nominees, View scores, View temperatures, View seeds,
                                        View positions) {
  i64 row = blockIdx.x, slices = nominees.shape[1];
  Draw draw(scores, row, seeds.integer(row), positions.integer(row));
  i64 token = draw.best_of(0, slices, [&](i64 i) { return nominees.integer(row, i, 0); });
  if (float best = scores.widened(row, token); temperatures.real(row) > 0)
    token = is_finite(best) ? draw.drawn_of(
                                  0, slices, [&](i64 i) { return nominees.integer(row, i, 1); }, best)
                            : -1;
  if (threadIdx.x == 0) out.integer(row) = token;
}
