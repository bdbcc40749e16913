// The output is cut into blocks of places by units of columns, and each thread takes a run of those.
#include "broadcast.h"
#include "dots.h"
#include "panel.h"
#include "piece.h"
#include "runtime/tuning.h"

namespace gs {
namespace {

constexpr int64_t kUnit = 24;                // columns
constexpr int64_t kBlockBytes = 256 * 1024;  // of packed tokens: they stay in the L2 cache
constexpr int64_t kSumsBytes = 32 * 1024;
constexpr int64_t kStrip = 48;               // columns that are finished together
constexpr int64_t kGroupBytes = 128 * 1024;  // of rows, which stay in L2 beside the next group

constexpr int64_t kPanelColumns = kRegisters == 32 ? 64 : 48, kPanelDepth = 128;  // when widened, it stays in L1
constexpr int64_t kSumsStride = kPanelColumns + kLanes;
constexpr int64_t kTileTokens = kRegisters == 32 ? 6 : 4;  // blocks of quantised and [in, out] products go by these
constexpr int64_t kStreamDepth = 8;
constexpr int64_t kFetchLead = 2048;           // bytes that fetching runs ahead of the next tile
constexpr int64_t kPageLead = 16384;           // one fetch this much further on gets the page walk done early
constexpr int64_t kStreamedBytes = 16 * 1024;  // a streamed line lives only in L1, so it must be read soon

// The extra vector keeps rows of a power-of-two length out of each other's cache sets.
int64_t widened_stride(int64_t depth) { return round_up(depth, kLanes) + kLanes; }

template <class T, int Rows>
void along_inputs(const Piece& piece) {
  const Tensor& matrix = piece.weight.matrix;
  int64_t depth = piece.plan.depth(), slab = slab_steps(ceil_div(depth, Operand<T>::kCount));
  const Vec* tokens = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  int64_t ahead = Rows * matrix.stride[0] + (piece.count <= kFewTokens ? tuning.lead : kFetchLead);
  bool streamed = tuning.level == 0 && piece.count <= kDotTokens && ahead <= kStreamedBytes;
  for (int64_t strip = piece.begin; strip < piece.end; strip += kStrip) {
    int64_t width = std::min(kStrip, piece.end - strip);
    for (int64_t column = 0; column < width; column += Rows) {
      Dots d{{}, depth, matrix.at(strip + column) + ahead, tokens, sums + column, kSumsStride, slab};
      __builtin_prefetch(d.upcoming + kPageLead, 0, 2);
      for (int r = 0; r < Rows; ++r) d.rows[r] = matrix.at(std::min(strip + column + r, piece.end - 1));
      if (piece.count > kDotTokens) dots_in_place<T>(d, piece.count);
      else streamed ? dots<T, Rows, Fetch::streamed>(d, piece.count) : dots<T, Rows, Fetch::kept>(d, piece.count);
    }
    piece.finish(sums, kSumsStride, strip, width);
  }
}

// For a batch, whose tokens together outgrow L1.
template <class T>
void in_groups(const Piece& piece) {
  const Tensor& matrix = piece.weight.matrix;
  int64_t depth = piece.plan.depth(), slab = slab_steps(ceil_div(depth, Operand<T>::kCount));
  int64_t group = std::clamp<int64_t>(kGroupBytes / sizeof(T) / depth / (kUnit / 2) * (kUnit / 2), kUnit / 2, kStrip);
  const Vec* tokens = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  for (int64_t row = piece.begin; row < piece.end; row += group) {
    int64_t rows = std::min(group, piece.end - row);
    Dots d{{matrix.at(row)}, depth, matrix.at(row + rows), tokens, sums, kSumsStride, slab};
    dots_in_group<T>(d, rows, matrix.stride[0], piece.count);
    piece.finish(sums, kSumsStride, row, rows);
  }
}

// For a few tokens: a tile takes one row from each quarter of the columns, so that memory is read as four streams.
template <class T>
void along_quarters(const Piece& piece) {
  constexpr int64_t kMost = kSumsBytes / 4 / 2 / kFewTokens / 16 * 16;  // columns; the sums are held in two orders
  static_assert((kMost / kDotRows - 1) % 2 == 1, "a whole strip's quarter must not be rounded up");
  const Tensor& matrix = piece.weight.matrix;
  float *mixed = piece.worker[piece.plan.sums], *sums = mixed + kFewTokens * kMost;
  for (int64_t strip = piece.begin; strip < piece.end; strip += kMost - kDotRows) {
    // An odd number of rows apart, the streams do not meet in the caches' sets.
    int64_t width = std::min(kMost - kDotRows, piece.end - strip), quarter = ceil_div(width, kDotRows) | 1;
    Dots d{{}, piece.plan.depth(), nullptr, reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]), mixed, kMost};
    d.slab = slab_steps(ceil_div(d.depth, Operand<T>::kCount)), d.fetch_step = tuning.lead;
    for (int64_t i = 0; i < quarter; ++i, d.out += kDotRows) {
      for (int r = 0; r < kDotRows; ++r) d.rows[r] = matrix.at(strip + std::min(r * quarter + i, width - 1));
      if (tuning.level == 0) dots<T, kDotRows, Fetch::apart_streamed>(d, piece.count);
      else if (tuning.level == 1) dots<T, kDotRows, Fetch::apart>(d, piece.count);
      else dots<T, kDotRows, Fetch::apart_into_l2>(d, piece.count);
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
  int64_t span = in_place ? kSumsBytes / 4 / piece.count / kPanelColumns * kPanelColumns : kPanelColumns;
  int64_t slab = in_place ? kStreamDepth : kPanelDepth;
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
        for (size_t line = 0; line <= kPanelColumns * sizeof(T); line += 64)
          __builtin_prefetch(matrix.at(strip, k + i + 16) + line);
        load_row(panel + i * kPanelColumns, {matrix.at(strip, k + i), matrix.dtype, matrix.stride[0]}, width);
      }
      p.b = reinterpret_cast<char*>(panel), p.b_stride = kPanelColumns * sizeof(float);
      p.columns = round_up(width, kLanes);
      multiply<float>(p);
    }
    piece.finish(sums, span, strip, width);
  }
}

enum class Way { quantised, affine, mxfp4, dots, broadcast, along_outputs };

// What a thread's packed tokens are, so that they are packed once for all the runs that need them.
struct Packed {
  const int64_t* places = nullptr;
  Way way = Way::quantised;
  int64_t variant = 0;  // a Quantised weight's bits, or the address of an Affine one's order
};

template <class Body>
INLINE void with_operand(Dtype dtype, bool is_mixed, Body body) {
  is_mixed&& dtype == Dtype::bf16 ? body(WideBF16{}) : with_type(dtype, body);
}

void compute(const Piece& piece, Packed& packed) {
  const ProductPlan& plan = piece.plan;
  const Tensor& matrix = piece.weight.matrix;
  Way way = piece.weight.is_mxfp4()                             ? Way::mxfp4
            : piece.weight.span                                 ? Way::affine
            : piece.weight.scales                               ? Way::quantised
            : !matrix.is_dense(1)                               ? Way::along_outputs
            : plan.broadcasts && piece.count > plan.some_tokens ? Way::broadcast
                                                                : Way::dots;
  int64_t variant = way == Way::quantised ? piece.weight.bits() : reinterpret_cast<int64_t>(piece.weight.order.data);
  bool packs = packed.places != piece.places || packed.way != way || packed.variant != variant;
  bool is_mixed = matrix.dtype != plan.x.dtype;
  packed = {piece.places, way, variant};
  float* to = piece.worker[plan.tokens];
  if (way == Way::affine) {
    if (packs) round_for_affine(piece);
    return multiply_affine(piece);
  }
  if (way == Way::quantised) {
    if (packs) round_tokens(piece);
    return multiply_quantised(piece);
  }
  if (way == Way::mxfp4) {
    if (packs) unzip_tokens(piece);
    return multiply_mxfp4(piece);
  }
  if (way == Way::along_outputs) {
    for (int64_t t = 0; packs && t < piece.count; ++t)
      load_row(to + t * widened_stride(plan.depth()), piece.input(t), plan.depth());
    return with_type(matrix.dtype, [&]<class T>(T) { along_outputs<T>(piece); });
  }
  if (packs)
    with_operand(plan.x.dtype, is_mixed, [&]<class T>(T) {
      if constexpr (kCanBroadcast)
        if (way == Way::broadcast) return pack_quarters<T>(piece);
      auto input = [&](int64_t token) { return piece.input(token); };
      pack_tiles<T>(reinterpret_cast<Vec*>(to), input, piece.count, plan.depth());
    });
  with_operand(matrix.dtype, is_mixed, [&]<class T>(T) {
    if constexpr (kCanBroadcast)
      if (way == Way::broadcast) return multiply_by_broadcast<T>(piece);
    if (piece.count <= kFewTokens)
      return tuning.streams > 1 ? along_quarters<T>(piece) : along_inputs<T, kDotRows>(piece);
    if (tuning.groups && piece.count <= plan.some_tokens) return in_groups<T>(piece);
    along_inputs<T, kFullRows>(piece);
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
  bool is_quantised = std::ranges::any_of(plan.weights, [](const Weight& each) { return bool(each.scales); });
  bool dots = is_quantised || matrix.is_dense(1);
  bool pairs = dots && !is_quantised && kHasPairDot && plan.x.dtype == Dtype::bf16 && matrix.dtype == Dtype::bf16;
  int64_t token_bytes = depth * (pairs || (is_quantised && !plan.weights[0].is_mxfp4()) ? 2 : 4);
  plan.some_tokens = std::clamp<int64_t>(2 * kBlockBytes / token_bytes, 2 * kDotTokens, 4 * kDotTokens);
  plan.broadcasts = kCanBroadcast && tuning.broadcasts && dots && !is_quantised && tokens > plan.some_tokens;
  plan.unit = is_quantised ? kQuantisedUnit : plan.broadcasts || (!dots && kRegisters == 32) ? 32 : kUnit;
  for (int64_t part = 0; part < plan.parts; ++part) plan.units += ceil_div(plan.weights[part].outputs, plan.unit);
  plan.least_run = dots ? 1 : tokens > kPanelRows ? kPanelColumns / plan.unit : plan.units;
  // An unpacking of the weights serves a whole block, which is therefore larger.
  int64_t bytes = is_quantised ? 2 * kBlockBytes : dots && !kCanBroadcast ? kBlockBytes / 2 : kBlockBytes;
  int64_t most = plan.broadcasts ? broadcast_block(ceil_div(token_bytes, sizeof(Vec)))
                                 : std::clamp<int64_t>(bytes / token_bytes, (dots ? 4 : 6) * kDotTokens, 256);
  int64_t together = plan.broadcasts ? kBroadcastTokens : is_quantised || !dots ? kTileTokens : kDotTokens;
  plan.block = std::min(tokens, round_up(ceil_div(tokens, ceil_div(tokens, most)), together));
  int64_t padded = round_up(plan.block, kQuarters);
  plan.tokens = call.scratch(padded * widened_stride(depth + 32 * is_quantised));
  if (is_quantised) plan.row_copy = call.scratch(2 * (depth + 32));
  plan.sums = call.scratch(std::max(padded * std::max(kSumsStride, kFinishedColumns), kSumsBytes / 4));
  if (plan.broadcasts) plan.carry = call.scratch<Vec>(padded * kCarriedColumns / kLanes);
  plan.panel = call.scratch(std::max({kPanelDepth * kPanelColumns, kSumsBytes / 4, kPanelBytes / 4}));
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
