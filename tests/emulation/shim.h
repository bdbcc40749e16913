// Runs CUDA C on the host, with a fiber for each thread. A warp runs as far ahead of the others as its barriers
// allow, and blocks and warps go forwards or backwards at random, so code that lacks a barrier gives wrong results.
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

namespace shim {

struct Index {
  unsigned x, y;
};
enum State { in_shuffle, at_barrier, finished };
struct Fiber {
  ucontext_t context;
  State state;
  unsigned shuffles, counts;
  uint64_t offered[2];  // used in turn, so that one wait is enough
  bool votes[2];
  std::vector<char> stack = std::vector<char>(1 << 16);
};

static std::vector<Fiber> fibers;
static ucontext_t scheduler;
static std::function<void()> body;

}  // namespace shim

static shim::Index threadIdx, blockIdx, blockDim;

static void wait_as(shim::State state) {
  shim::Fiber& me = shim::fibers[threadIdx.x];
  me.state = state;
  swapcontext(&me.context, &shim::scheduler);
}

static void __syncthreads() { wait_as(shim::at_barrier); }

static int __syncthreads_count(bool vote) {
  int turn = shim::fibers[threadIdx.x].counts++ % 2, count = 0;
  shim::fibers[threadIdx.x].votes[turn] = vote;
  __syncthreads();
  for (unsigned thread = 0; thread < blockDim.x; ++thread) count += shim::fibers[thread].votes[turn];
  return count;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int lanes) {
  int turn = shim::fibers[threadIdx.x].shuffles++ % 2;
  std::memcpy(&shim::fibers[threadIdx.x].offered[turn], &value, sizeof value);
  wait_as(shim::in_shuffle);
  std::memcpy(&value, &shim::fibers[threadIdx.x ^ lanes].offered[turn], sizeof value);
  return value;
}

template <class T>
T atomicAdd(T* place, T value) {
  return std::exchange(*place, *place + value);
}
static unsigned atomicOr(unsigned* place, unsigned value) { return std::exchange(*place, *place | value); }
static float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

namespace shim {

static std::minstd_rand orders;

// False if some threads wait where the others never arrive.
static bool run_block() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    Fiber& fiber = fibers[thread];
    fiber.shuffles = fiber.counts = 0;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
    makecontext(
        &fiber.context, [] { body(), wait_as(finished); }, 0);
  }
  for (State block = at_barrier; block != finished;) {
    bool backwards = orders() % 2;
    for (unsigned warp = 0; warp < blockDim.x; warp += 32) {
      auto thread = [&](unsigned lane) { return backwards ? blockDim.x - 1 - warp - lane : warp + lane; };
      State state;
      do {
        for (unsigned lane = 0; lane < 32; ++lane) {
          threadIdx.x = thread(lane);
          swapcontext(&scheduler, &fibers[threadIdx.x].context);
          if (lane > 0 && fibers[threadIdx.x].state != state) return false;
          state = fibers[threadIdx.x].state;
        }
      } while (state == in_shuffle);
      if (warp > 0 && state != block) return false;
      block = state;
    }
  }
  return true;
}

// Returns what went wrong, if anything.
template <class... Arguments>
const char* launch(void (*kernel)(Arguments...), const unsigned* shape, void** arguments, const size_t* sizes) {
  size_t i = 0;
  if (!((sizes[i++] == sizeof(Arguments)) && ...) || sizes[i] != 0) return "the arguments do not fit the kernel";
  if (shape[2] % 32 || shape[2] > 1024 || shape[1] > 65535) return "the launch has a shape that CUDA refuses";
  body = [&] {
    [&]<size_t... I>(std::index_sequence<I...>) { kernel(*static_cast<Arguments*>(arguments[I])...); }
    (std::index_sequence_for<Arguments...>{});
  };
  blockDim.x = shape[2];
  if (fibers.size() < blockDim.x) fibers.resize(blockDim.x);
  bool last_first = orders() % 2;
  for (unsigned block = 0, blocks = shape[0] * shape[1]; block < blocks; ++block) {
    unsigned index = last_first ? blocks - 1 - block : block;
    blockIdx = {index % shape[0], index / shape[0]};
    if (!run_block()) return "the threads of a block reach different barriers";
  }
  return nullptr;
}

}  // namespace shim
