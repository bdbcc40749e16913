// The output is cut into blocks of places by units of columns, and each thread takes a run of these cells.
#include "broadcast.h"
#include "dots.h"
#include "panel.h"
#include "piece.h"
#include "runtime/tuning.h"

namespace gs {
namespace {

constexpr int64_t kUnit = 24;                // columns
constexpr int64_t kBlockBytes = 256 * 1024;  // of packed tokens: they stay in the L2 cache
constexpr int64_t kStrip = 48;               // columns that are finished together
constexpr int64_t kGroupBytes = 128 * 1024;  // of rows, which stay in L2 beside the next group

constexpr int64_t kPanelColumns = kRegisters == 32 ? 64 : 48, kPanelDepth = 128;  // when widened, it stays in L1
constexpr int64_t kSumsStride = kPanelColumns + kLanes;
constexpr int64_t kTileTokens = kRegisters == 32 ? 6 : 4;  // a quantised or [in, out] block is a multiple of this
constexpr int64_t kStreamDepth = 8;
constexpr int64_t kPrefetchBytes = 2048;       // bytes that prefetching runs ahead of the next tile
constexpr int64_t kPagePrefetchBytes = 16384;  // one prefetch this much further on gets the page walk done early
constexpr int64_t kStreamedBytes = 16 * 1024;  // a streamed line lives only in L1, so it must be read soon

// The extra vector keeps rows of a power-of-two length out of each other's cache sets.
int64_t widened_stride(int64_t depth) { return round_up(depth, kLanes) + kLanes; }

// For weights stored [out, in]: tiles of `Rows` neighbouring rows, so that memory is read as one stream.
template <class T, int Rows>
void along_inputs(const Piece& piece) {
  const Tensor& matrix = piece.weight.matrix;
  int64_t depth = piece.plan.depth(), slab = slab_steps(ceil_div(depth, Operand<T>::kCount));
  const Vec* tokens = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  int64_t ahead = Rows * matrix.stride[0] + (piece.count <= kFewTokens ? tuning.prefetch_bytes : kPrefetchBytes);
  bool streamed = tuning.cache_level == 0 && piece.count <= kDotTokens && ahead <= kStreamedBytes;
  for (int64_t strip = piece.begin; strip < piece.end; strip += kStrip) {
    int64_t width = std::min(kStrip, piece.end - strip);
    for (int64_t column = 0; column < width; column += Rows) {
      Dots d{.rows = {},
             .depth = depth,
             .upcoming = matrix.at(strip + column) + ahead,
             .x = tokens,
             .out = sums + column,
             .out_stride = kSumsStride,
             .slab = slab};
      __builtin_prefetch(d.upcoming + kPagePrefetchBytes, 0, 2);
      for (int r = 0; r < Rows; ++r) d.rows[r] = matrix.at(std::min(strip + column + r, piece.end - 1));
      if (streamed) dots<T, Rows, Prefetch::streamed>(d, piece.count);
      else if (piece.count <= kDotTokens) dots<T, Rows, Prefetch::kept>(d, piece.count);
      else if constexpr (Rows == kFullRows) dots_in_place<T>(d, piece.count);
    }
    piece.finish(sums, kSumsStride, strip, width);
  }
}

// For a batch, whose tokens together outgrow L1.
template <class T, Prefetch How>
void in_groups(const Piece& piece) {
  const Tensor& matrix = piece.weight.matrix;
  int64_t depth = piece.plan.depth(), slab = slab_steps(ceil_div(depth, Operand<T>::kCount));
  int64_t group = std::clamp<int64_t>(kGroupBytes / sizeof(T) / depth / (kUnit / 2) * (kUnit / 2), kUnit / 2, kStrip);
  const Vec* tokens = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  for (int64_t row = piece.begin; row < piece.end; row += group) {
    int64_t rows = std::min(group, piece.end - row);
    Dots d{.rows = {matrix.at(row)},
           .depth = depth,
           .upcoming = matrix.at(row + rows),
           .x = tokens,
           .out = sums,
           .out_stride = kSumsStride,
           .slab = slab};
    dots_in_group<T, How>(d, rows, matrix.stride[0], piece.count);
    piece.finish(sums, kSumsStride, row, rows);
  }
}

template <class T, int Rows>
void dots_along_streams(const Piece& piece) {
  Dots d{.rows = {},
         .depth = piece.plan.depth(),
         .upcoming = nullptr,
         .x = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]),
         .out = nullptr,
         .out_stride = 0,
         .slab = slab_steps(ceil_div(piece.plan.depth(), Operand<T>::kCount)),
         .prefetch_step = tuning.prefetch_bytes};
  along_streams<Rows>(piece, piece.count, [&](auto row_at, float* out, int64_t out_stride) {
    for (int r = 0; r < Rows; ++r) d.rows[r] = row_at(r);
    d.out = out;
    d.out_stride = out_stride;
    if (tuning.cache_level == 0) dots<T, Rows, Prefetch::apart_streamed>(d, piece.count);
    else if (tuning.cache_level == 1) dots<T, Rows, Prefetch::apart>(d, piece.count);
    else dots<T, Rows, Prefetch::apart_into_l2>(d, piece.count);
  });
}

// Whether vectors lie along the sum.
bool takes_dots(const Weight& weight) { return weight.matrix.is_dense(1); }

// For weights stored [in, out]. A few tokens read wide runs of them in place. Otherwise the tokens share a float32 copy
// of one small panel at a time.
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
      Panel p{.c = sums,
              .c_stride = span,
              .a = tokens + k,
              .a_stride = x_stride,
              .b = matrix.at(strip, k),
              .b_stride = matrix.stride[1],
              .rows = piece.count,
              .depth = rows,
              .columns = width,
              .accumulate = k > 0};
      if (in_place) {
        multiply_panel<T, PanelPrefetch::next_rows>(p);
        continue;
      }
      for (int64_t i = 0; i < p.depth; ++i) {
        for (size_t line = 0; line <= kPanelColumns * sizeof(T); line += 64)
          __builtin_prefetch(matrix.at(strip, k + i + 16) + line);
        load_row(panel + i * kPanelColumns, {matrix.at(strip, k + i), matrix.dtype, matrix.stride[0]}, width);
      }
      p.b = reinterpret_cast<char*>(panel);
      p.b_stride = kPanelColumns * sizeof(float);
      p.columns = round_up(width, kLanes);
      multiply_panel<float>(p);
    }
    piece.finish(sums, span, strip, width);
  }
}

enum class Path { symmetric, affine, mxfp4, dots, broadcast, bulk, along_outputs };

// Which tokens a thread has packed, and how, so that it packs them once for all the runs that need them.
struct PackedTokens {
  const int64_t* places = nullptr;
  Path path = Path::symmetric;
  int middle = 0;  // of a quantised weight's codes
  const char* order = nullptr;

  bool operator==(const PackedTokens&) const = default;
};

Path path_of(const Piece& piece) {
  if (kHasBulk && piece.plan.is_bulk) return Path::bulk;
  if (piece.weight.is_mxfp4()) return Path::mxfp4;
  if (piece.weight.span) return Path::affine;
  if (piece.weight.scales) return Path::symmetric;
  if (!takes_dots(piece.weight)) return Path::along_outputs;
  if (is_chained(piece.plan, piece.weight)) return piece.count > 1 ? Path::broadcast : Path::dots;
  if (piece.plan.broadcasts && piece.count > piece.plan.memory_bound_tokens) return Path::broadcast;
  return Path::dots;
}

template <class T>
void multiply_by_dots(const Piece& piece) {
  if (piece.count <= kFewTokens)
    return tuning.streams > 1 ? dots_along_streams<T, kDotRows>(piece) : along_inputs<T, kDotRows>(piece);
  if constexpr (kThinTokens > 0)
    if (piece.count <= kThinTokens)
      return piece.count <= kDotTokens ? dots_along_streams<T, kFullRows>(piece)
                                       : dots_along_streams<T, kThinRows>(piece);
  if constexpr (!Operand<T>::kChained) {
    if (tuning.batches == Batches::staged_groups && piece.count <= kDotTokens)
      return dots_along_streams<T, kFullRows>(piece);
    if (tuning.batches != Batches::in_order && piece.count <= piece.plan.memory_bound_tokens)
      return tuning.batches == Batches::groups ? in_groups<T, Prefetch::split>(piece)
                                               : in_groups<T, Prefetch::staged>(piece);
    along_inputs<T, kFullRows>(piece);
  }
}

void compute(const Piece& piece, PackedTokens& packed) {
  const MatmulPlan& plan = piece.plan;
  const Tensor& matrix = piece.weight.matrix;
  Path path = path_of(piece);
  const bool has_codes = path == Path::symmetric || path == Path::affine;
  const PackedTokens needed{piece.places, path, has_codes ? piece.weight.middle() : 0, piece.weight.order.data};
  const bool must_pack = std::exchange(packed, needed) != needed;
  float* to = piece.worker[plan.tokens];
  if (path == Path::affine) {
    if (must_pack) quantise_for_affine(piece);
    return multiply_affine(piece);
  }
  if (path == Path::symmetric) {
    if (must_pack) quantise_for_symmetric(piece);
    return multiply_symmetric(piece);
  }
  if (path == Path::mxfp4) {
    if (must_pack) unzip_tokens(piece);
    return multiply_mxfp4(piece);
  }
  if (path == Path::bulk) {
    if (must_pack) pack_for_bulk(piece);
    return multiply_in_bulk(piece);
  }
  if (path == Path::along_outputs) {
    for (int64_t t = 0; must_pack && t < piece.count; ++t)
      load_row(to + t * widened_stride(plan.depth()), piece.input(t), plan.depth());
    return with_type(matrix.dtype, [&]<class T>(T) { along_outputs<T>(piece); });
  }
  if (path == Path::broadcast) {
    if (must_pack) pack_for_broadcast(piece);
    return multiply_by_broadcast(piece);
  }
  if (must_pack)
    with_operand(plan, piece.weight, plan.x.dtype, [&]<class T>(T) {
      auto input = [&](int64_t token) { return piece.input(token); };
      pack_tiles<T>(reinterpret_cast<Vec*>(to), input, piece.count, plan.depth());
    });
  with_operand(plan, piece.weight, matrix.dtype, [&]<class T>(T) { multiply_by_dots<T>(piece); });
}

// A counting sort of the places by expert. Every thread sorts for itself, which takes less than a barrier.
// Returns the number of blocks.
int64_t sort_into_blocks(const MatmulPlan& plan, const Worker& worker) {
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

void run(const MatmulPlan& plan, const Worker& worker) {
  int64_t items = sort_into_blocks(plan, worker) * plan.units;
  PackedTokens packed;
  for (Range run; run = worker.claim(items, plan.min_run), run.begin < run.end;)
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

// Chooses how the output is cut: into units of columns, and blocks of places.
void choose_sizes(MatmulPlan& plan, bool is_quantised, bool uses_dots) {
  const Weight& first = plan.weights[0];
  const int64_t tokens = plan.out.shape[0];
  bool is_bf16 = plan.x.dtype == Dtype::bf16 && first.matrix.dtype == Dtype::bf16;
  bool packs_two_bytes = is_quantised ? !first.is_mxfp4() : uses_dots && kHasPairDot && is_bf16;
  int64_t token_bytes = plan.depth() * (packs_two_bytes ? 2 : 4);
  plan.memory_bound_tokens = std::clamp<int64_t>(2 * kBlockBytes / token_bytes, 2 * kDotTokens, 4 * kDotTokens);
  const bool chains = is_chained(plan, first);
  plan.broadcasts = kCanBroadcast && uses_dots && !is_quantised &&
                    (chains || (tuning.broadcasts && tokens > plan.memory_bound_tokens));

  auto tokens_in = [&](int64_t bytes, int64_t min_tokens) {
    return std::clamp<int64_t>(bytes / token_bytes, min_tokens, 256);
  };
  int64_t max_block, block_multiple;
  if (is_quantised) {  // the weights are unpacked once for a whole block, which is therefore larger
    plan.unit = kQuantisedUnit;
    max_block = tokens_in(2 * kBlockBytes, 4 * kDotTokens);
    block_multiple = kTileTokens;
  } else if (plan.is_bulk) {
    plan.unit = kBulkPart;
    max_block = kBulkTokens;
    block_multiple = 2 * kLanes;
  } else if (plan.broadcasts) {
    const BroadcastShape shape = broadcast_shape(chains);
    plan.unit = tokens > plan.memory_bound_tokens ? shape.finished_columns / 2 : kUnit;
    max_block = shape.max_block(ceil_div(token_bytes, sizeof(Vec)));
    block_multiple = shape.tokens();
  } else if (uses_dots) {
    plan.unit = kUnit;
    max_block = tokens_in(kCanBroadcast ? kBlockBytes : kBlockBytes / 2, 4 * kDotTokens);
    block_multiple = kDotTokens;
  } else {  // weights stored [in, out]
    plan.unit = kRegisters == 32 ? 32 : kUnit;
    max_block = tokens_in(kBlockBytes, 6 * kDotTokens);
    block_multiple = kTileTokens;
  }
  for (int64_t part = 0; part < plan.parts; ++part) plan.units += ceil_div(plan.weights[part].outputs, plan.unit);
  if (uses_dots) plan.min_run = 1;
  else plan.min_run = tokens > kPanelRows ? kPanelColumns / plan.unit : plan.units;
  int64_t blocks = ceil_div(tokens, max_block);
  plan.block = std::min(tokens, round_up(ceil_div(tokens, blocks), block_multiple));
}

}  // namespace

void launch_matmul(Call& call, Matmul matmul) {
  MatmulPlan plan{};
  static_cast<Matmul&>(plan) = std::move(matmul);
  int64_t tokens = plan.out.shape[0], places = tokens * plan.out.shape[1], depth = plan.depth();
  int64_t experts = plan.weights.size() / plan.parts, work = places * plan.out.shape[2] * depth / 4;
  accept(depth > 0);
  if (places * plan.out.shape[2] == 0) return;
  bool is_quantised = std::ranges::any_of(plan.weights, [](const Weight& each) { return bool(each.scales); });
  bool uses_dots = is_quantised || takes_dots(plan.weights[0]);
  plan.is_bulk &= kHasBulk && std::ranges::all_of(plan.weights, takes_dots);
  choose_sizes(plan, is_quantised, uses_dots);

  int64_t padded = round_up(plan.block, plan.is_bulk ? kLanes : kQuarters);
  plan.tokens = call.scratch(padded * widened_stride(is_quantised ? depth + kGroup : depth));
  if (is_quantised) plan.row_copy = call.scratch(2 * (depth + kGroup));
  plan.sums = call.scratch(std::max(padded * std::max(kSumsStride, kFinishedStride), kSumsBytes / 4));
  if (kCanBroadcast) {
    constexpr BroadcastShape shape = broadcast_shape(true);  // which needs more
    plan.carry = call.scratch<Vec>(padded / kQuarters * shape.fours() * shape.carried_columns() / shape.rows);
  }
  if (plan.is_bulk) plan.carry = call.scratch<Vec>(kBulkStride * kBulkColumns / kLanes);
  plan.panel = call.scratch(std::max({kPanelDepth * kPanelColumns, kSumsBytes / 4, kPanelBytes / 4}));
  plan.places = call.scratch<int64_t>(places);
  plan.ends = call.scratch<int64_t>(experts);
  plan.blocks = call.scratch<Block>(places / plan.block + experts);

  Reads reads;  // for read_ahead.h
  if (uses_dots && experts == 1 && tokens <= plan.block && size_t(plan.parts) <= reads.runs.size())
    for (int64_t part = 0; part < plan.parts; ++part) {
      const Tensor& each = plan.weights[part].matrix;
      reads.runs[part] = {each.data, each.shape[0] * each.stride[0]};
    }
  call.launch(
      work, [plan = std::move(plan)](const Worker& worker) { run(plan, worker); }, reads);
}

}  // namespace gs
