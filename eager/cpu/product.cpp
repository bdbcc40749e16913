// The output is cut into blocks of places by units of columns, and each thread takes a run of those.
#include "dots.h"
#include "panel.h"
#include "piece.h"
#include "tuning.h"

namespace gs {
namespace {

constexpr bool kWidensInPlace = kLanes == 8;         // where it is nearly free; elsewhere tiles share a widened copy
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

template <class T, int Rows>
void along_inputs(const Piece& piece) {
  const Tensor& matrix = piece.weight.matrix;
  int64_t depth = piece.plan.depth(), steps = ceil_div(depth, Operand<T>::kCount);
  const Vec* tokens = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  int64_t ahead = Rows * matrix.stride[0] + (piece.count < kDotTokens ? tuning.lead : kFetchLead);
  bool streamed = tuning.bypasses_caches && piece.count <= kDotTokens && ahead <= kStreamedBytes;
  for (int64_t strip = piece.begin; strip < piece.end; strip += kStrip) {
    int64_t width = std::min(kStrip, piece.end - strip);
    for (int64_t column = 0; column < width; column += Rows) {
      Dots d{{}, depth, matrix.at(strip + column) + ahead, tokens, sums + column, kSumsStride};
      __builtin_prefetch(d.upcoming + kPageLead, 0, 2);
      for (int r = 0; r < Rows; ++r) d.rows[r] = matrix.at(std::min(strip + column + r, piece.end - 1));
      if constexpr (Rows == kFullRows && kWidensInPlace)
        if (piece.count > kDotTokens) {
          dots_in_place<T>(d, piece.count);
          continue;
        }
      if constexpr (Rows == kFullRows && !kWidensInPlace && sizeof(T) == 2 && !Operand<T>::kPairs)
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

// For a few tokens: a tile takes one row from each quarter of the columns, so that memory is read as four streams.
template <class T>
void along_quarters(const Piece& piece) {
  constexpr int64_t kMost = kSumsBytes / 4 / 2 / kDotTokens;  // columns at a time; the sums are held in two orders
  const Tensor& matrix = piece.weight.matrix;
  float *mixed = piece.worker[piece.plan.sums], *sums = mixed + kDotTokens * kMost;
  for (int64_t strip = piece.begin; strip < piece.end; strip += kMost - kDotRows) {
    // An odd number of rows apart, the streams do not meet in the caches' sets.
    int64_t width = std::min(kMost - kDotRows, piece.end - strip), quarter = ceil_div(width, kDotRows) | 1;
    Dots d{{}, piece.plan.depth(), nullptr, reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]), mixed, kMost};
    d.fetch_step = tuning.lead;
    for (int64_t i = 0; i < quarter; ++i, d.out += kDotRows) {
      for (int r = 0; r < kDotRows; ++r) d.rows[r] = matrix.at(strip + std::min(r * quarter + i, width - 1));
      tuning.bypasses_caches ? dots<T, kDotRows, Fetch::apart_streamed>(d, piece.count)
                             : dots<T, kDotRows, Fetch::apart>(d, piece.count);
    }
    for (int64_t token = 0; token < piece.count; ++token)
      for (int r = 0; r < kDotRows; ++r)
        for (int64_t i = 0; i < quarter; ++i)
          sums[token * kMost + r * quarter + i] = mixed[token * kMost + i * kDotRows + r];
    piece.finish(sums, kMost, strip, width);
  }
}

// A few tokens read wide runs of the weights in place. More share a widened copy of one small panel at a time.
template <class T>
void along_outputs(const Piece& piece) {
  const Tensor& matrix = piece.weight.matrix;
  int64_t depth = piece.plan.depth(), x_stride = widened_stride(depth);
  float *tokens = piece.worker[piece.plan.tokens], *sums = piece.worker[piece.plan.sums];
  float* panel = piece.worker[piece.plan.panel];
  bool in_place = piece.count <= kPanelRows && matrix.is_dense(0);
  int64_t span = in_place ? kSumsBytes / 4 / piece.count / kStrip * kStrip : kStrip;
  int64_t slab = in_place ? kStreamDepth : kSlab;
  for (int64_t strip = piece.begin; strip < piece.end; strip += span) {
    int64_t width = std::min(span, piece.end - strip);
    for (int64_t k = 0; k < depth; k += slab) {
      int64_t rows = std::min(slab, depth - k);
      Panel p{sums, span, tokens + k, x_stride, matrix.at(strip, k), matrix.stride[1], piece.count, rows, width, k > 0};
      if (in_place) {
        multiply<T, Ahead::next_rows>(p);
        continue;
      }
      for (int64_t i = 0; i < p.depth; ++i) {
        for (size_t line = 0; line <= kStrip * sizeof(T); line += 64)
          __builtin_prefetch(matrix.at(strip, k + i + 16) + line);
        load_row(panel + i * kStrip, {matrix.at(strip, k + i), matrix.dtype, matrix.stride[0]}, width);
      }
      p.b = reinterpret_cast<char*>(panel), p.b_stride = kStrip * sizeof(float);
      p.columns = round_up(width, kLanes);
      multiply<float>(p);
    }
    piece.finish(sums, span, strip, width);
  }
}

// What a thread's packed tokens are, so that they are packed once for all the runs that need them.
struct Packed {
  const int64_t* places = nullptr;
  bool for_dots = false;
};

template <class Body>
INLINE void with_operand(Dtype dtype, bool is_mixed, Body body) {
  is_mixed&& dtype == Dtype::bf16 ? body(WideBF16{}) : with_type(dtype, body);
}

void compute(const Piece& piece, Packed& packed) {
  const ProductPlan& plan = piece.plan;
  const Tensor& matrix = piece.weight.matrix;
  if (piece.weight.scales) {
    if (std::exchange(packed.places, piece.places) != piece.places) round_tokens(piece);
    return multiply_quantised(piece);
  }
  bool use_dots = matrix.is_dense(1), is_mixed = matrix.dtype != plan.x.dtype;
  if (packed.places != piece.places || packed.for_dots != use_dots) {
    float* to = piece.worker[plan.tokens];
    auto input = [&](int64_t token) { return piece.input(token); };
    if (use_dots)
      with_operand(plan.x.dtype, is_mixed,
                   [&]<class T>(T) { pack_tiles<T>(reinterpret_cast<Vec*>(to), input, piece.count, plan.depth()); });
    else
      for (int64_t t = 0; t < piece.count; ++t) load_row(to + t * widened_stride(plan.depth()), input(t), plan.depth());
    packed = {piece.places, use_dots};
  }
  if (!use_dots) return with_type(matrix.dtype, [&]<class T>(T) { along_outputs<T>(piece); });
  with_operand(matrix.dtype, is_mixed, [&]<class T>(T) {
    if (piece.count < kDotTokens && tuning.streams > 1) return along_quarters<T>(piece);
    piece.count < kDotTokens ? along_inputs<T, kDotRows>(piece) : along_inputs<T, kFullRows>(piece);
  });
}

// Every thread sorts for itself, which takes less than a barrier. Returns the number of blocks.
int64_t sort_into_blocks(const ProductPlan& plan, const Worker& worker) {
  int64_t tokens = plan.out.shape[0], choices = plan.out.shape[1], experts = plan.weights.size() / plan.parts;
  int64_t *places = worker[plan.places], *ends = worker[plan.ends], blocks = 0;
  auto each_place = [&](auto visit) {
    for (int64_t token = 0; token < tokens; ++token)
      for (int64_t choice = 0; choice < choices; ++choice)
        visit(token * choices + choice,
              plan.experts ? checked("experts", plan.experts.integer(token, choice), 0, experts) : choice);
  };
  std::fill_n(ends, experts, 0);
  each_place([&](int64_t, int64_t expert) { ++ends[expert]; });
  for (int64_t expert = 0, first = 0; expert < experts; ++expert) {
    int64_t end = first + std::exchange(ends[expert], first);
    for (; first < end; first = std::min(first + plan.block, end))
      worker[plan.blocks][blocks++] = {expert, first, std::min(plan.block, end - first)};
  }
  each_place([&](int64_t place, int64_t expert) { places[ends[expert]++] = place; });
  return blocks;
}

void run(const ProductPlan& plan, const Worker& worker) {
  int64_t items = sort_into_blocks(plan, worker) * plan.units;
  Packed packed;
  for (Range run; run = worker.claim(items, plan.least_run), run.begin < run.end;)
    for (int64_t index = run.begin / plan.units; index * plan.units < run.end; ++index) {
      const Block& block = worker[plan.blocks][index];
      for (int64_t part = 0, unit = index * plan.units, out_column = 0; part < plan.parts; ++part) {
        const Weight& weight = plan.weights[block.expert * plan.parts + part];
        int64_t begin = std::max<int64_t>(0, run.begin - unit) * plan.unit;
        int64_t end = std::min(weight.outputs, (run.end - unit) * plan.unit);
        if (begin < end)
          compute({plan, worker, worker[plan.places] + block.first, block.count, weight, out_column, begin, end},
                  packed);
        unit += ceil_div(weight.outputs, plan.unit);
        out_column += weight.outputs;
      }
    }
}

}  // namespace

void launch_product(Call& call, Product product) {
  ProductPlan plan{};
  static_cast<Product&>(plan) = std::move(product);
  int64_t tokens = plan.out.shape[0], places = tokens * plan.out.shape[1], depth = plan.depth();
  int64_t experts = plan.weights.size() / plan.parts, work = places * plan.out.shape[2] * depth / 4;
  accept(depth > 0);
  if (places * plan.out.shape[2] == 0) return;
  const Tensor& matrix = plan.weights[0].matrix;
  bool is_quantised = bool(plan.weights[0].scales);
  plan.unit = is_quantised ? kQuantisedUnit : kUnit;
  for (int64_t part = 0; part < plan.parts; ++part) plan.units += ceil_div(plan.weights[part].outputs, plan.unit);
  bool dots = is_quantised || matrix.is_dense(1);
  bool pairs = dots && kHasPairDot && plan.x.dtype == Dtype::bf16 && matrix.dtype == Dtype::bf16;
  plan.least_run = dots ? 1 : tokens > kPanelRows ? kStrip / kUnit : plan.units;
  // A copy or an unpacking of the weights serves a whole block, which is therefore larger.
  int64_t bytes = is_quantised ? 2 * kBlockBytes : dots && kWidensInPlace ? kBlockBytes / 2 : kBlockBytes;
  int64_t most =
      std::clamp<int64_t>(bytes / (depth * (pairs || is_quantised ? 2 : 4)), (dots ? 4 : 6) * kDotTokens, 256);
  plan.block = std::min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), kDotTokens));
  plan.tokens = call.scratch(plan.block * widened_stride(depth + 32 * is_quantised));
  if (is_quantised) plan.row_copy = call.scratch(depth + 32);
  plan.sums = call.scratch(std::max(plan.block * kSumsStride, kSumsBytes / 4));
  if (!kWidensInPlace) plan.carry = call.scratch<Vec>(plan.block * kFullRows);
  plan.panel = call.scratch(std::max(kSlab * kStrip, kSumsBytes / 4));
  plan.places = call.scratch<int64_t>(places), plan.ends = call.scratch<int64_t>(experts);
  plan.blocks = call.scratch<Block>(places / plan.block + experts);
  Reads reads;
  if (dots && experts == 1 && tokens <= plan.block && size_t(plan.parts) <= reads.runs.size())
    for (int64_t part = 0; part < plan.parts; ++part) {
      const Tensor& each = plan.weights[part].matrix;
      reads.runs[part] = {each.data, each.shape[0] * each.stride[0]};
    }
  call.launch(
      work, [plan = std::move(plan)](const Worker& worker) { run(plan, worker); }, reads);
}

}  // namespace gs
