// Nothing is sorted: top-k and top-p are thresholds, found by bisection among the few tokens that a cheap bound
// leaves as candidates.

// A float's sort key: an integer of the same order. Both zeros are one number, and NaN is above all others.
__device__ inline unsigned key_of(float x) {
  unsigned bits = __float_as_uint(x == 0 ? 0.0f : x);
  return x != x ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float value_of(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

__device__ inline bool is_finite(float x) { return x > -infinity() && x < infinity(); }

// The highest key in [low, high] that passes, or low if none does. Every thread must call it.
template <class Passes>
__device__ unsigned bisect(unsigned low, unsigned high, Passes passes) {
  while (low < high) {
    unsigned middle = high - (high - low) / 2;
    if (passes(middle)) low = middle;
    else high = middle - 1;
  }
  return low;
}

// The highest threshold in [low, high] from which on the keys weigh at least `needed`, or low if none does.
// Each pass weighs the keys into a bin for each thread, and keeps one bin.
template <class Weigh>
__device__ unsigned threshold_keeping(const unsigned* keys, i64 count, unsigned low, unsigned high, u64 needed,
                                      Weigh weigh) {
  __shared__ u64 bins[kSliceThreads];
  while (low < high) {
    unsigned step = (high - low) / blockDim.x + 1;
    u64 above = 0;
    bins[threadIdx.x] = 0;
    __syncthreads();
    block_for(0, count, [&](i64 i) {
      if (unsigned key = keys[i]; key > high) above += weigh(key);
      else if (key >= low) atomicAdd(&bins[(key - low) / step], weigh(key));
    });
    __syncthreads();
    u64 local = bins[threadIdx.x];
    low += step * bisect(0, (high - low) / step,
                         [&](unsigned bin) { return block_sum(above + (threadIdx.x >= bin ? local : 0)) >= needed; });
    high = low + smaller(high - low, step - 1);
  }
  return low;
}

// In fixed point, so that sums do not depend on their order, with room for the largest vocabulary, 2^24.
__device__ inline u64 mass_of(unsigned key, float best) { return u64(expf(value_of(key) - best) * 0x1p39f); }

// A row's settings. The three kernels of the filter each have a block for each slice of each row.
struct Filter {
  i64 k;
  float p, min_probability;
  bool has_k, has_any;

  __device__ Filter(i64 vocab, const View& temperatures, const View& top_k, const View& top_p, const View& min_p)
      : k(top_k.integer(blockIdx.x)), p(top_p.real(blockIdx.x)), min_probability(min_p.real(blockIdx.x)) {
    has_k = k > 0 && k < vocab;
    has_any = temperatures.real(blockIdx.x) > 0 && (has_k || p < 1 || min_probability > 0);
  }
};

enum Statistic { kCount, kMass, kFloor, kTop };  // what `gather_candidates` leaves of a row, in [rows, 4]

// Each thread also leaves the key of its best score, in `maxima` [rows, slices * threads].
extern "C" __global__ void divide_logits(View out, View maxima, View stats, View logits, View temperatures) {
  Slice slice(logits.shape[1]);
  float temperature = temperatures.real(slice.row), divisor = temperature > 0 ? temperature : 1;
  unsigned best = key_of(-infinity());
  block_for(slice.begin, slice.end, [&](i64 i) {
    best = larger(best, key_of(out.real(slice.row, i) = logits.as_float(slice.row, i) / divisor));
  });
  maxima.at<unsigned>(slice.row, blockIdx.y * blockDim.x + threadIdx.x) = best;
  if (blockIdx.y == 0 && threadIdx.x <= kMass) stats.integer(slice.row, threadIdx.x) = 0;
}

// From the maxima alone comes a floor, below which no token is kept. The keys above it go to `candidates`.
extern "C" __global__ void gather_candidates(View candidates, View stats, View maxima, View scores, View temperatures,
                                             View top_k, View top_p, View min_p) {
  Slice slice(scores.shape[1]);
  Filter filter(scores.shape[1], temperatures, top_k, top_p, min_p);
  if (!filter.has_any) return;
  const unsigned* keys = &maxima.at<unsigned>(slice.row);
  unsigned floor = key_of(-infinity()), top = floor;
  block_for(0, maxima.shape[1], [&](i64 i) { top = larger(top, keys[i]); });
  float best = value_of(top = block_max(top));
  if (is_finite(best) && filter.has_k) {
    // If k tokens are this good, the k-th best is no worse.
    floor = threshold_keeping(keys, maxima.shape[1], floor, top, filter.k, [](unsigned) { return 1ULL; });
  } else if (is_finite(best) && filter.p < 1) {
    u64 local = 0;
    block_for(0, maxima.shape[1], [&](i64 i) { local += mass_of(keys[i], best); });
    // Tokens below this cannot together hold 1 - p of the maxima's mass, let alone of the whole.
    double dropped = (1 - double(larger(filter.p, 0.0f))) * block_sum(local) * 0x1p-39;
    floor = larger(floor, smaller(key_of(float(best + log(dropped / scores.shape[1] / 2))) - 1, top));
  }
  if (blockIdx.y == 0 && threadIdx.x == 0)
    stats.integer(slice.row, kFloor) = floor, stats.integer(slice.row, kTop) = top;
  if (!is_finite(best) || !(filter.has_k || filter.p < 1)) return;

  u64 mass = 0;
  block_for(slice.begin, slice.end, [&](i64 i) {
    float score = scores.real(slice.row, i);
    mass += filter.has_k ? 0 : mass_of(key_of(score), best);
    if (key_of(score) >= floor && score > -infinity())
      candidates.at<unsigned>(slice.row, atomicAdd(&stats.at<u64>(slice.row, kCount), 1ULL)) = key_of(score);
  });
  mass = block_sum(mass);
  if (threadIdx.x == 0) atomicAdd(&stats.at<u64>(slice.row, kMass), mass);
}

// Every block of a row finds the same threshold among the candidates, and applies it to its own slice, in place.
extern "C" __global__ void truncate_scores(View scores, View candidates, View stats, View temperatures, View top_k,
                                           View top_p, View min_p) {
  Slice slice(scores.shape[1]);
  Filter filter(scores.shape[1], temperatures, top_k, top_p, min_p);
  if (!filter.has_any) return;
  unsigned threshold = stats.integer(slice.row, kFloor), top = stats.integer(slice.row, kTop);
  float best = value_of(top);
  if (!is_finite(best)) return;

  const unsigned* keys = &candidates.at<unsigned>(slice.row);
  i64 count = stats.integer(slice.row, kCount);
  if (filter.has_k) threshold = threshold_keeping(keys, count, threshold, top, filter.k, [](unsigned) { return 1ULL; });
  if (filter.p < 1) {
    u64 total = stats.integer(slice.row, kMass);
    if (filter.has_k) {
      block_for(0, count, [&](i64 i) { total += keys[i] >= threshold ? mass_of(keys[i], best) : 0; });
      total = block_sum(total);
    }
    u64 needed = u64(ceil(double(larger(filter.p, 0.0f)) * total));
    threshold =
        threshold_keeping(keys, count, threshold, top, needed, [&](unsigned key) { return mass_of(key, best); });
  }
  float gap = filter.min_probability > 0 ? logf(smaller(filter.min_probability, 1.0f)) : -infinity();
  block_for(slice.begin, slice.end, [&](i64 i) {
    if (float& score = scores.real(slice.row, i); key_of(score) < threshold || score - best < gap) score = -infinity();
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
  unsigned seed_hash, salt;

  __device__ Draw(const View& scores, i64 row, u64 seed, unsigned position) : scores(scores), row(row) {
    unsigned low = seed, high = seed >> 32;
    seed_hash = mix(low ^ mix(high ^ mix(position)));
    salt = mix(high + mix(low + position + 1));
  }

  // Of token(i) for i in [begin, end), the first with the highest score.
  template <class Token>
  __device__ i64 argmax(i64 begin, i64 end, Token token) const {
    u64 local = 0;
    block_for(begin, end, [&](i64 i) {
      local = larger(local, u64(key_of(scores.as_float(row, token(i)))) << 32 | ~unsigned(token(i)));
    });
    return ~unsigned(block_max(local));
  }

  // The first with the highest score plus noise. `best` is the highest score, and is finite.
  template <class Token>
  __device__ i64 gumbel_max(i64 begin, i64 end, Token token, double best) const {
    constexpr double kNoiseRange = 26.1;  // from -3.2 to 22.9, so a token further behind cannot win
    double lead = -infinity();
    unsigned leader = ~0u;
    for (i64 i = begin + threadIdx.x; i < end; i += blockDim.x)
      if (double behind = scores.as_float(row, token(i)) - best; behind > -kNoiseRange) {
        double uniform = (mix(mix(unsigned(token(i)) ^ seed_hash) + salt) + 0.5) * 0x1p-32;
        if (double noisy = behind - log(-log1p(-uniform)); noisy > lead) lead = noisy, leader = token(i);
      }
    return ~block_max(lead == block_max(lead) ? ~leader : 0u);
  }
};

// One block for each slice of each row. It writes the slice's best token and its drawn one, into [rows, slices, 2].
extern "C" __global__ void sample_slices(View winners, View scores, View temperatures, View seeds, View positions) {
  Slice slice(scores.shape[1]);
  Draw draw(scores, slice.row, seeds.integer(slice.row), positions.integer(slice.row));
  auto identity = [](i64 i) { return i; };
  i64 top = draw.argmax(slice.begin, slice.end, identity), drawn = top;
  if (float best = scores.as_float(slice.row, top); temperatures.real(slice.row) > 0 && is_finite(best))
    drawn = draw.gumbel_max(slice.begin, slice.end, identity, best);
  if (threadIdx.x == 0)
    winners.integer(slice.row, blockIdx.y, 0) = top, winners.integer(slice.row, blockIdx.y, 1) = drawn;
}

// One block a row.
extern "C" __global__ void sample_rows(View out, View winners, View scores, View temperatures, View seeds,
                                       View positions) {
  i64 row = blockIdx.x, slices = winners.shape[1];
  Draw draw(scores, row, seeds.integer(row), positions.integer(row));
  i64 token = draw.argmax(0, slices, [&](i64 i) { return winners.integer(row, i, 0); });
  if (float best = scores.as_float(row, token); temperatures.real(row) > 0)
    token = is_finite(best) ? draw.gumbel_max(0, slices, [&](i64 i) { return winners.integer(row, i, 1); }, best) : -1;
  if (threadIdx.x == 0) out.integer(row) = token;
}
