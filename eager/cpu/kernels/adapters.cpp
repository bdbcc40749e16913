// Adapters, in two launches: x times `down` into a shared buffer, and that times `up` into y. Both ops take this way,
// and every sum has one order, so a token's bits depend neither on the op, nor on the weights' layout, nor on the
// batch.
#include <span>

#include "panel.h"
#include "runtime/call.h"

namespace gs {
namespace {

constexpr int kRanks = 4, kTokens = kRegisters == 32 ? 4 : 2;  // in a tile of the first matmul
constexpr int64_t kRankShares = 4;                             // among which an adapter's ranks are divided
constexpr int64_t kStrip = 256, kSlab = 16;                    // columns and ranks, in a panel of the second
constexpr int64_t kBlockBytes = 256 * 1024;                    // of widened tokens, which stay in the L2 cache

struct Adapter {
  Tensor down, up;
  float scale = 1;
  Tensor spans = {}, scales = {};  // if it is routed
  int64_t column = 0;

  Range ranks_of(int64_t choice) const {
    if (!spans) return {0, down.shape[0]};
    checked("choices", choice, 0, spans.shape[0]);
    int64_t end = checked("spans", spans.integer(choice, 1), 0, down.shape[0] + 1);
    return {checked("spans", spans.integer(choice, 0), 0, end + 1), end};
  }
};

// Tokens [first, first + count), in the order that sorts them by choice.
struct Block {
  int64_t choice, first, count;
  float* low_rank = nullptr;  // [count, width], with the adapters' ranks side by side
  int64_t width = 0;
};

struct Plan {
  Tensor y, x, choices = {}, query_starts = {};
  std::vector<Adapter> adapters = {};
  int64_t block = 0, stride = 0;  // tokens in a block, and floats in a widened token
  int64_t width = 0;              // the most that a block can have
  float* low_rank = nullptr;
  Scratch<int64_t> rows = {}, tokens = {};
  Scratch<Block> blocks = {};
  Scratch<float> widened = {}, panel = {}, sums = {};
};

int64_t width_of(Range ranks) { return round_up(ranks.end - ranks.begin, kRanks); }

// The blocks lie end to end in the buffer, so that little of it is touched. Returns their number.
int64_t lay_out(const Plan& plan, std::span<Block> blocks) {
  float* next = plan.low_rank;
  for (Block& block : blocks) {
    for (const Adapter& adapter : plan.adapters) block.width += width_of(adapter.ranks_of(block.choice));
    block.low_rank = std::exchange(next, next + block.count * block.width);
  }
  return blocks.size();
}

float* low_rank_of(const Plan& plan, const Block& block, const Adapter& adapter) {
  float* at = block.low_rank;
  for (const Adapter* each = plan.adapters.data(); each != &adapter; ++each)
    at += width_of(each->ranks_of(block.choice));
  return at;
}

// Every thread sorts for itself. Returns the number of blocks.
int64_t sort_into_blocks(const Plan& plan, const Worker& worker) {
  int64_t *rows = worker[plan.rows], *tokens = worker[plan.tokens], sorted = 0, count = 0;
  Block* blocks = worker[plan.blocks];
  auto add = [&](int64_t choice, int64_t token, int64_t end) {
    for (; token < end; ++token, ++blocks[count - 1].count) {
      if (!count || blocks[count - 1].choice != choice || blocks[count - 1].count == plan.block)
        blocks[count++] = {choice, sorted, 0};
      tokens[sorted++] = token;
    }
  };
  if (!plan.choices) return add(0, 0, plan.y.shape[0]), lay_out(plan, {blocks, size_t(count)});
  int64_t routed = 0;
  for (int64_t row = 0, start = checked("query_starts[0]", plan.query_starts.integer(0), 0, 1);
       row < plan.choices.shape[0]; ++row) {
    start = checked("query_starts", plan.query_starts.integer(row + 1), start, plan.y.shape[0] + 1);
    if (plan.choices.integer(row) >= 0) rows[routed++] = row;
  }
  std::ranges::sort(rows, rows + routed, {}, [&](int64_t row) { return std::pair(plan.choices.integer(row), row); });
  for (int64_t row : std::span(rows, routed))
    add(plan.choices.integer(row), plan.query_starts.integer(row), plan.query_starts.integer(row + 1));
  return lay_out(plan, {blocks, size_t(count)});
}

// Rows of `down`. An adapter is read in runs too short for the CPU to find, so others are prefetched beside them.
struct DownTile {
  const char *rows[kRanks], *upcoming[2 * kRanks];
};

template <class T, int Tokens = kTokens>
void down_tiles(const Plan& plan, const DownTile& tile, const float* x, int64_t count, float* out, int64_t width) {
  for (; count >= Tokens; count -= Tokens, x += Tokens * plan.stride, out += Tokens * width) {
    Vec sums[Tokens][kRanks] = {};
    for (int64_t i = 0; i < plan.x.shape[1]; i += kLanes) {
      if (count == Tokens && i * sizeof(T) % kCacheLine == 0)
        UNROLL for (const char* row : tile.upcoming) __builtin_prefetch(row + i * sizeof(T), 0, 2);
      UNROLL for (int r = 0; r < kRanks; ++r) {
        Vec weights = in_register(load<T>(tile.rows[r] + i * sizeof(T)));
        UNROLL for (int t = 0; t < Tokens; ++t) sums[t][r] = fma(weights, load(x + t * plan.stride + i), sums[t][r]);
      }
    }
    UNROLL for (int t = 0; t < Tokens; ++t)
        write(out + t * width, sum_each(sums[t][0], sums[t][1], sums[t][2], sums[t][3]));
  }
  if constexpr (Tokens > 1) down_tiles<T, Tokens - 1>(plan, tile, x, count, out, width);
}

// `down` is read in place if its rows are whole vectors, and otherwise through a float32 copy.
void multiply_by_down(const Plan& plan, const Worker& worker) {
  const int64_t per_block = plan.adapters.size() * kRankShares, inputs = plan.x.shape[1];
  const int64_t blocks = sort_into_blocks(plan, worker);
  float *copy = worker[plan.widened], *x = copy + kRanks * plan.stride;
  const Block* widened = nullptr;
  for (auto [item, end] = worker.share(blocks * per_block); item < end; ++item) {
    const Block &block = worker[plan.blocks][item / per_block], &next = (&block)[item / per_block + 1 < blocks];
    const Adapter& adapter = plan.adapters[item % per_block / kRankShares];
    const auto [first, last] = adapter.ranks_of(block.choice);
    const int64_t tiles = ceil_div(last - first, kRanks), share = item % kRankShares;
    const bool is_in_place = adapter.down.is_dense(1) && inputs % kLanes == 0;
    for (int64_t index = tiles * share / kRankShares; index < tiles * (share + 1) / kRankShares; ++index) {
      for (int64_t t = 0; widened != &block && t < block.count; ++t)
        load_row(x + t * plan.stride, row_of(plan.x, worker[plan.tokens][block.first + t]), inputs);
      widened = &block;
      DownTile tile;
      for (int r = 0; r < kRanks; ++r) {
        const int64_t rank = std::min(first + index * kRanks + r, last - 1);
        if (!is_in_place) load_row(copy + r * plan.stride, row_of(adapter.down, rank), inputs);
        tile.rows[r] = is_in_place ? adapter.down.at(rank) : reinterpret_cast<char*>(copy + r * plan.stride);
        tile.upcoming[r] =
            adapter.down.at(std::min(adapter.ranks_of(next.choice).begin + rank - first, adapter.down.shape[0] - 1));
        tile.upcoming[kRanks + r] = adapter.up.at(0, rank);
      }
      with_type(is_in_place ? adapter.down.dtype : Dtype::f32, [&]<class T>(T) {
        down_tiles<T>(plan, tile, x, block.count, low_rank_of(plan, block, adapter) + index * kRanks, block.width);
      });
    }
  }
}

// `up` is read in place if its outputs lie side by side, and otherwise through a float32 copy of a slab at a time.
template <class T>
void up_panels(Panel p, const Tensor& up, int64_t output, Range ranks, float* panel) {
  for (int64_t rank = ranks.begin; rank < ranks.end; rank += kSlab, p.a += kSlab, p.accumulate = true) {
    p.depth = std::min(kSlab, ranks.end - rank);
    if (up.is_dense(0)) {
      p.b = up.at(output, rank), p.b_stride = up.stride[1];
      for (int64_t k = 0; k < p.depth; ++k)  // the next strip
        for (size_t line = 0; line < kStrip * sizeof(T); line += kCacheLine)
          __builtin_prefetch(p.b + k * p.b_stride + kStrip * sizeof(T) + line, 0, 2);
      multiply_panel<T>(p);
      continue;
    }
    if (up.is_dense(1)) transpose_rows<T>(panel, kStrip, up.at(output, rank), up.stride[0], p.columns, p.depth);
    for (int64_t k = 0; !up.is_dense(1) && k < p.depth; ++k)
      load_row(panel + k * kStrip, {up.at(output, rank + k), up.dtype, up.stride[0]}, p.columns);
    p.b = reinterpret_cast<char*>(panel), p.b_stride = kStrip * sizeof(float);
    multiply_panel<float>(p);
  }
}

template <class T>
INLINE void add_scaled(Strided y, const float* sums, Vec scale, int64_t count) {
  int64_t i = 0;
  for (char* at = y.data; y.step == sizeof(T) && i + 2 * kLanes <= count; i += 2 * kLanes, at = y.data + i * sizeof(T))
    store_two<T>(at, fma(load(sums + i), scale, load<T>(at)),
                 fma(load(sums + i + kLanes), scale, load<T>(at + kLanes * sizeof(T))));
  for (float lanes[kLanes]; i < count; i += kLanes) {
    const Strided part{y.data + i * y.step, y.dtype, y.step};
    load_row(lanes, part, std::min<int64_t>(kLanes, count - i));
    store(lanes, fma(load(sums + i), scale, load(lanes)));
    store_row<T>(part, lanes, std::min<int64_t>(kLanes, count - i));
  }
}

// A strip of y takes its adapters in turn, since their columns may overlap.
void multiply_by_up(const Plan& plan, const Worker& worker) {
  const int64_t strips = ceil_div(plan.y.shape[1], kStrip);
  float *sums = worker[plan.sums], *panel = worker[plan.panel];
  for (auto [item, end] = worker.share(sort_into_blocks(plan, worker) * strips); item < end; ++item)
    for (const Adapter& adapter : plan.adapters) {
      const Block& block = worker[plan.blocks][item / strips];
      const int64_t strip = item % strips * kStrip, column = std::max(strip, adapter.column);
      const int64_t columns = std::min(strip + kStrip, adapter.column + adapter.up.shape[0]) - column;
      const Range ranks = columns > 0 ? adapter.ranks_of(block.choice) : Range{};
      if (ranks.begin == ranks.end) continue;
      const Panel p{.c = sums,
                    .c_stride = kStrip,
                    .a = low_rank_of(plan, block, adapter),
                    .a_stride = block.width,
                    .b = nullptr,
                    .b_stride = 0,
                    .rows = block.count,
                    .depth = 0,
                    .columns = columns,
                    .accumulate = false};
      with_type(adapter.up.dtype,
                [&]<class T>(T) { up_panels<T>(p, adapter.up, column - adapter.column, ranks, panel); });
      const Vec scale = splat(adapter.spans ? adapter.scales.real(block.choice) : adapter.scale);
      with_type(plan.y.dtype, [&]<class T>(T) {
        for (int64_t t = 0; t < block.count; ++t)
          add_scaled<T>(row_of(plan.y, worker[plan.tokens][block.first + t], column), sums + t * kStrip, scale,
                        columns);
      });
    }
}

// Reads y, x and the adapters. `read_scale` takes the fields between an adapter's `up` and its column.
Plan read_plan(Call& call, const char* kind, auto read_scale) {
  Tensor y = call.updated(floating, {any, any});
  Plan plan{.y = y, .x = call.input(floating, {y.shape[0], any})};
  call.each(kind, [&] {
    Tensor down = call.input(floating, {any, plan.x.shape[1]});
    Adapter adapter{.down = down, .up = call.input(down.dtype, {any, down.shape[0]})};
    read_scale(adapter);
    adapter.column = call.integer();
    accept(adapter.column >= 0 && adapter.column <= y.shape[1] - adapter.up.shape[0]);
    plan.adapters.push_back(adapter);
    plan.width += round_up(down.shape[0], kRanks);
  });
  return plan;
}

void launch_plan(Call& call, Plan plan) {
  const int64_t tokens = plan.y.shape[0], rows = plan.choices ? plan.choices.shape[0] : 1;
  plan.stride = round_up(plan.x.shape[1], kLanes) + kLanes;
  plan.block = std::clamp<int64_t>(kBlockBytes / 4 / plan.stride / 12, 1, 4) * 12;
  plan.low_rank = call.buffer(tokens * plan.width);
  plan.rows = call.scratch<int64_t>(rows);
  plan.tokens = call.scratch<int64_t>(tokens);
  plan.blocks = call.scratch<Block>(tokens / plan.block + rows);
  plan.widened = call.scratch((kRanks + std::min(tokens, plan.block)) * plan.stride);
  plan.panel = call.scratch(kSlab * kStrip);
  plan.sums = call.scratch(plan.block * kStrip);
  call.launch(tokens * plan.x.shape[1] * plan.width, [plan](const Worker& worker) { multiply_by_down(plan, worker); });
  call.launch(tokens * plan.y.shape[1] * plan.width, [plan](const Worker& worker) { multiply_by_up(plan, worker); });
}

KERNEL(add_low_rank) {
  launch_plan(call, read_plan(call, "LowRank", [&](Adapter& adapter) { adapter.scale = call.number(); }));
}

KERNEL(add_routed_low_rank) {
  Plan plan = read_plan(call, "RoutedLowRank", [&](Adapter& adapter) {
    adapter.spans = call.input(Dtype::i64, {any, 2});
    adapter.scales = call.input(Dtype::f32, {adapter.spans.shape[0]});
  });
  plan.choices = call.input(Dtype::i64, {any});
  plan.query_starts = call.input(Dtype::i64, {plan.choices.shape[0] + 1});
  accept(plan.choices.shape[0] > 0);
  launch_plan(call, std::move(plan));
}

}  // namespace
}  // namespace gs
