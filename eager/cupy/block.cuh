// Work that the threads of one block share. Blocks are whole warps.
constexpr int kSlice = 4096, kSliceThreads = 256;  // as in launch.py

template <class T>
__device__ T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
__device__ T larger(T a, T b) {
  return b > a ? b : a;
}

// Shares the numbers in [begin, end) out between the threads, neighbours to neighbours.
template <class Visit>
__device__ void block_for(i64 begin, i64 end, Visit visit) {
#pragma unroll 4
  for (i64 i = begin + threadIdx.x; i < end; i += blockDim.x) visit(i);
}

// The part of the vocabulary that this block takes, in a grid of rows by slices.
struct Slice {
  i64 row, begin, end;

  __device__ explicit Slice(i64 vocab)
      : row(blockIdx.x), begin(i64(blockIdx.y) * kSlice), end(smaller(begin + kSlice, vocab)) {}
};

// Every thread must call it, and every thread gets the result. `combine` must not care for order.
template <class T, class Combine>
__device__ T block_reduce(T value, Combine combine) {
  __shared__ T by_warp[32];
  for (int lanes = 16; lanes > 0; lanes /= 2) value = combine(value, __shfl_xor_sync(~0u, value, lanes));
  __syncthreads();  // the last reduction's readers have finished
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = by_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, by_warp[warp]);
  return value;
}

__device__ inline u64 block_sum(u64 value) {
  return block_reduce(value, [](u64 a, u64 b) { return a + b; });
}

template <class T>
__device__ T block_max(T value) {
  return block_reduce(value, [](T a, T b) { return larger(a, b); });
}
