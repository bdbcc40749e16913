// linear. The output is cut into blocks of tokens by units of columns, and each thread takes a run of those.
#include "call.h"
#include "dots.h"
#include "panel.h"

namespace gs {
namespace {

constexpr int64_t kUnit = kFullRows == 3 ? 24 : 16;  // columns
constexpr int64_t kBlockBytes = 256 * 1024;          // of packed tokens: they stay in the L2 cache
constexpr int64_t kSumsBytes = 32 * 1024;
constexpr int64_t kStrip = kFullRows == 3 ? 48 : 64, kSlab = 128;  // columns and depth of a widened panel, for L1
constexpr int64_t kSumsStride = kStrip + kLanes;
constexpr int64_t kStreamDepth = 8;
constexpr int64_t kFetchLead = 2048;           // bytes that fetching runs ahead of the next tile
constexpr int64_t kPageLead = 16384;           // one fetch this much further on gets the page walk done early
constexpr int64_t kStreamedBytes = 16 * 1024;  // a streamed line lives only in L1, so it must be read soon

// The extra vector keeps rows of a power-of-two length out of each other's cache sets.
int64_t widened_stride(int64_t depth) { return round_up(depth, kLanes) + kLanes; }

struct Plan {
  Tensor x, out;
  std::vector<Dense> weights;
  int64_t block, units;  // tokens in a block; column units over all weights
  int64_t least_run;     // of units: weights stored [in, out] are read well only in wide runs
  Scratch<float> tokens, sums, panel;
  Scratch<Vec> carry;
};

// One thread's current block of tokens, and the columns [begin, end) of one weight.
struct Piece {
  const Plan& plan;
  const Worker& worker;
  int64_t first, count;
  const Dense& weight;
  int64_t out_column, begin, end;

  // Adds the bias to sums [count, width], and rounds them into the output.
  void finish(float* sums, int64_t stride, int64_t column, int64_t width) const {
    float* bias = worker[plan.panel];
    if (weight.bias) load_row(bias, row_of(weight.bias, column), width);
    for (int64_t token = 0; token < count; ++token, sums += stride) {
      if (weight.bias)
        for (int64_t i = 0; i < width; i += kLanes) store(sums + i, load(sums + i) + load(bias + i));
      store_row(row_of(plan.out, first + token, out_column + column), sums, width);
    }
  }
};

template <class T, int Rows>
void along_inputs(const Piece& piece) {
  const Tensor& matrix = piece.weight.matrix;
  int64_t depth = matrix.shape[1], steps = ceil_div(depth, Operand<T>::kCount);
  const Vec* tokens = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  int64_t ahead = Rows * matrix.stride[0] + kFetchLead;
  bool streamed = streaming_pays() && piece.count <= kDotTokens && ahead <= kStreamedBytes;
  for (int64_t strip = piece.begin; strip < piece.end; strip += kStrip) {
    int64_t width = std::min(kStrip, piece.end - strip);
    for (int64_t column = 0; column < width; column += Rows) {
      Dots d{{}, depth, matrix.at(strip + column) + ahead, tokens, sums + column, kSumsStride};
      __builtin_prefetch(d.upcoming + kPageLead, 0, 2);
      for (int r = 0; r < Rows; ++r) d.rows[r] = matrix.at(std::min(strip + column + r, piece.end - 1));
      if constexpr (Rows == kFullRows && sizeof(T) == 2 && !Operand<T>::kPairs)
        if (piece.count > kDotTokens) {
          d.copy = reinterpret_cast<Vec*>(piece.worker[piece.plan.panel]), d.carry = piece.worker[piece.plan.carry];
          dots_by_copy<T>(d, piece.count);
          continue;
        }
      streamed ? dots<T, Rows, Fetch::streamed>(d, piece.count) : dots<T, Rows, Fetch::kept>(d, piece.count);
      for (int64_t token = kDotTokens; token < piece.count; token += kDotTokens) {
        d.x += kDotTokens * steps;
        d.out += kDotTokens * kSumsStride;
        dots<T, Rows, Fetch::none>(d, piece.count - token);
      }
    }
    piece.finish(sums, kSumsStride, strip, width);
  }
}

// A few tokens read wide runs of the weights in place. More share a widened copy of one small panel at a time.
template <class T>
void along_outputs(const Piece& piece) {
  const Tensor& matrix = piece.weight.matrix;
  int64_t depth = matrix.shape[1], x_stride = widened_stride(depth);
  float *tokens = piece.worker[piece.plan.tokens], *sums = piece.worker[piece.plan.sums];
  float* panel = piece.worker[piece.plan.panel];
  bool in_place = piece.count <= kPanelRows && matrix.is_dense(0);
  int64_t span = in_place ? kSumsBytes / 4 / piece.count / kStrip * kStrip : kStrip;
  int64_t slab = in_place ? kStreamDepth : kSlab;
  for (int64_t strip = piece.begin; strip < piece.end; strip += span) {
    int64_t width = std::min(span, piece.end - strip);
    for (int64_t k = 0; k < depth; k += slab) {
      Panel p{sums,
              span,
              tokens + k,
              x_stride,
              matrix.at(strip, k),
              matrix.stride[1],
              piece.count,
              std::min(slab, depth - k),
              width,
              k > 0,
              slab * matrix.stride[1]};
      if (in_place) {
        multiply<T>(p);
        continue;
      }
      for (int64_t i = 0; i < p.depth; ++i) {
        for (size_t line = 0; line <= kStrip * sizeof(T); line += 64)
          __builtin_prefetch(matrix.at(strip, k + i + 16) + line);
        load_row(panel + i * kStrip, {matrix.at(strip, k + i), matrix.dtype, matrix.stride[0]}, width);
      }
      p.b = reinterpret_cast<char*>(panel), p.b_stride = kStrip * sizeof(float), p.ahead = 0;
      p.columns = round_up(width, kLanes);
      multiply<float>(p);
    }
    piece.finish(sums, span, strip, width);
  }
}

// What a thread's packed tokens are, so that they are packed once for all the runs that need them.
struct Packed {
  int64_t first = -1;
  bool for_dots = false;
};

template <class T>
void compute(const Piece& piece, Packed& packed) {
  const Tensor& x = piece.plan.x;
  bool use_dots = piece.weight.matrix.is_dense(1);
  if (packed.first != piece.first || packed.for_dots != use_dots) {
    float* to = piece.worker[piece.plan.tokens];
    if (use_dots) pack_tiles<T>(reinterpret_cast<Vec*>(to), x, piece.first, piece.count);
    else
      for (int64_t t = 0; t < piece.count; ++t)
        load_row(to + t * widened_stride(x.shape[1]), row_of(x, piece.first + t), x.shape[1]);
    packed = {piece.first, use_dots};
  }
  if (!use_dots) along_outputs<T>(piece);
  else piece.count < kDotTokens ? along_inputs<T, kDotRows>(piece) : along_inputs<T, kFullRows>(piece);
}

template <class T>
void run(const Plan& plan, const Worker& worker) {
  int64_t tokens = plan.x.shape[0], items = ceil_div(tokens, plan.block) * plan.units;
  Packed packed;
  for (Range run; run = worker.claim(items, plan.least_run), run.begin < run.end;)
    for (int64_t block = run.begin / plan.units; block * plan.units < run.end; ++block) {
      int64_t first = block * plan.block, unit = block * plan.units, out_column = 0;
      for (const Dense& weight : plan.weights) {
        int64_t outputs = weight.matrix.shape[0];
        int64_t begin = std::max<int64_t>(0, run.begin - unit) * kUnit,
                end = std::min(outputs, (run.end - unit) * kUnit);
        if (begin < end)
          compute<T>({plan, worker, first, std::min(plan.block, tokens - first), weight, out_column, begin, end},
                     packed);
        unit += ceil_div(outputs, kUnit);
        out_column += outputs;
      }
    }
}

KERNEL(linear) {
  Plan plan{};
  plan.x = call.input(floating, {any, any});
  int64_t tokens = plan.x.shape[0], depth = plan.x.shape[1], outputs = 0;
  accept(depth > 0);
  plan.weights = call.weights(plan.x.dtype, depth);
  for (const Dense& weight : plan.weights) {
    outputs += weight.matrix.shape[0];
    plan.units += ceil_div(weight.matrix.shape[0], kUnit);
  }
  plan.out = call.output(call.flag() ? Dtype::f32 : plan.x.dtype, {tokens, outputs});
  if (tokens == 0 || outputs == 0) return;

  bool dots = plan.weights[0].matrix.is_dense(1), pairs = dots && kHasPairDot && plan.x.dtype == Dtype::bf16;
  plan.least_run = dots ? 1 : tokens > kPanelRows ? kStrip / kUnit : plan.units;
  int64_t most = std::clamp<int64_t>(kBlockBytes / (depth * (pairs ? 2 : 4)), 24, 256);
  plan.block = std::min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), kDotTokens));
  plan.tokens = call.scratch(plan.block * widened_stride(depth));
  plan.sums = call.scratch(std::max(plan.block * kSumsStride, kSumsBytes / 4));
  plan.carry = call.scratch<Vec>(plan.block * kFullRows);
  plan.panel = call.scratch(std::max(kSlab * kStrip, kSumsBytes / 4));
  call.launch(tokens * outputs * depth / 4, [plan = std::move(plan)](const Worker& worker) {
    with_type(plan.x.dtype, [&]<class T>(T) { run<T>(plan, worker); });
  });
}

}  // namespace
}  // namespace gs
