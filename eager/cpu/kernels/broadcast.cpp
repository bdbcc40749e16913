// Many tokens times weights stored [out, in], with the bits of dots.h. A vector holds one quarter of a step for each of
// several tokens, and that quarter of a weight row is broadcast against it. So a tile takes fewer bytes from L2 for
// each product, and has far less to sum across lanes. Chained weights are read in place, in one pass. Others are
// widened into a copy, which a tile goes over once for each quarter.
#include "broadcast.h"

#include "runtime/tuning.h"

namespace gs {
namespace {

template <class T>
constexpr BroadcastShape kShape = broadcast_shape(Operand<T>::kChained);
constexpr int kChainedRows = broadcast_shape(true).rows;
constexpr int64_t kStreamedTokens = 8;    // with more, neighbouring rows are as fast, and their sums need no sorting
constexpr int64_t kPrefetchBytes = 2048;  // in each stream

// Visits each slab as its first step and its number of steps.
template <class T, class Visit>
INLINE void each_slab(int64_t depth, Visit visit) {
  int64_t steps = ceil_div(depth, Operand<T>::kCount), slab = slab_steps(steps);
  for (int64_t first = 0; first < steps; first += slab) visit(first, std::min(slab, steps - first));
}

// Lays the tokens out [slab][tile][step][quarter][vector] for chained weights, and with the quarter before the step for
// others. The last vector is filled up with its last token.
template <class T>
void pack_quarters(const Piece& piece, bool is_chained) {
  using O = Operand<T>;
  const int64_t depth = piece.plan.depth(), vectors = ceil_div(piece.count, kQuarters);
  const int64_t tile_vectors = broadcast_shape(is_chained).vectors;
  for (int64_t vector = 0; vector < vectors; ++vector) {
    Strided rows[kQuarters];
    for (int i = 0; i < kQuarters; ++i) rows[i] = piece.input(std::min(vector * kQuarters + i, piece.count - 1));
    int64_t tile = vector / tile_vectors * tile_vectors, width = std::min(tile_vectors, vectors - tile);
    int64_t whole = rows[0].step == sizeof(T) ? depth / O::kCount : 0;
    each_slab<T>(depth, [&](int64_t first, int64_t steps) {
      Vec* to = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]) + (first * vectors + tile * steps) * kQuarters +
                vector - tile;
      const int64_t step_apart = is_chained ? kQuarters * width : width,
                    quarter_apart = is_chained ? width : steps * width;
      for (int64_t step = first; step < first + steps; ++step, to += step_apart) {
        Vec x[kQuarters];
        int64_t k = step * O::kCount;
        if (step < whole) UNROLL for (int i = 0; i < kQuarters; ++i) x[i] = O::load(rows[i].data + step * O::kBytes);
        else
          for (int i = 0; i < kQuarters; ++i)
            x[i] = O::gather(rows[i].data + k * rows[i].step, rows[i].step, std::min(O::kCount, depth - k));
        transpose_quarters(x);
        UNROLL for (int quarter = 0; quarter < kQuarters; ++quarter) to[quarter * quarter_apart] = x[quarter];
      }
    });
  }
}

// One slab of a tile's rows, and how far its tokens have come.
struct Broadcast {
  const char* rows[kChainedRows];  // of the weights. Rows past the piece's end repeat its last.
  int64_t steps;
  int64_t whole;    // of those steps, the ones that are read in place
  const Vec* copy;  // of the others, [step][row]
  const Vec* x;
  Vec* carry;    // for each vector and four rows: a quarter holds one token's sums over the slabs so far
  bool resumes;  // from `carry`
  float* out;    // [token][out_stride], in the last slab, with room for whole fours
  int64_t out_stride;
  int64_t ahead, prefetch_step;  // each step prefetches so far past the start of each row, and then moves on
};

template <class T, int Rows, int Vectors>
INLINE void add_quarter(Vec (&sums)[Vectors][Rows], const Vec* x, auto address_of) {
  // Whichever side is smaller stays in registers while the other streams past.
  if constexpr (Vectors < Rows) {
    Vec tokens[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) tokens[v] = in_register(x[v]);
    UNROLL for (int r = 0; r < Rows; ++r) {
      Vec weights = (Vec)in_order((Ints)load_quarter(address_of(r)));
      UNROLL for (int v = 0; v < Vectors; ++v) sums[v][r] =
          (Vec)in_order((Ints)Operand<T>::multiply_add(weights, tokens[v], sums[v][r]));
    }
  } else {
    Vec weights[Rows];
    UNROLL for (int r = 0; r < Rows; ++r) weights[r] = in_register(load_quarter(address_of(r)));
    UNROLL for (int v = 0; v < Vectors; ++v) {
      Vec tokens = in_register(x[v]);
      UNROLL for (int r = 0; r < Rows; ++r) sums[v][r] = Operand<T>::multiply_add(weights[r], tokens, sums[v][r]);
    }
  }
}

template <class T, int Locality, int Rows, int Vectors>
INLINE void sum_in_one_pass(Vec (&sums)[Vectors][Rows], const Broadcast& b) {
  const Vec* x = b.x;
  const char* rows[Rows];
  UNROLL for (int r = 0; r < Rows; ++r) rows[r] = b.rows[r];
  const int64_t prefetch_step = b.prefetch_step, end = b.whole * sizeof(Vec);
  int64_t ahead = b.ahead;
  ROLLED for (int64_t offset = 0; offset < end; offset += sizeof(Vec), ahead += prefetch_step) {
    UNROLL for (int quarter = 0; quarter < kQuarters; ++quarter, x += Vectors) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        if (r % kQuarters == quarter) __builtin_prefetch(rows[r] + ahead, 0, Locality);
      }
      add_quarter<T>(sums, x, [&](int r) { return rows[r] + offset + quarter * sizeof(Four); });
    }
  }
  if (b.whole == b.steps) return;
  ROLLED for (int quarter = 0; quarter < kQuarters; ++quarter, x += Vectors) {
    add_quarter<T>(sums, x, [&](int r) { return reinterpret_cast<const Four*>(b.copy + r) + quarter; });
  }
}

template <class T, int Locality, int Rows, int Vectors>
INLINE void sum_by_quarters(Vec (&sums)[Vectors][Rows], const Broadcast& b) {
  Vec earlier[Vectors][Rows];
  auto each = [&](auto visit) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < Vectors; ++v) UNROLL for (int r = 0; r < Rows; ++r) visit(v, r);
  };
  const Vec* x = b.x;
  const int64_t prefetch_step = b.prefetch_step;
  ROLLED for (int quarter = 0; quarter < kQuarters; ++quarter) {
    each([&](int v, int r) { sums[v][r] = Vec{}; });
    const Four* w = reinterpret_cast<const Four*>(b.copy) + quarter;
    const char* const* rows = b.rows + quarter * (Rows / kQuarters);
    int64_t ahead = b.ahead;
    ROLLED for (const Vec* end = x + b.steps * Vectors; x < end; x += Vectors, w += Rows * kQuarters) {
      UNROLL for (int r = 0; r < Rows / kQuarters; ++r) __builtin_prefetch(rows[r] + ahead, 0, Locality);
      ahead += prefetch_step;
      add_quarter<T>(sums, x, [&](int r) { return w + r * kQuarters; });
    }
    if (quarter > 0) each([&](int v, int r) { sums[v][r] = earlier[v][r] + sums[v][r]; });
    if (quarter + 1 < kQuarters) each([&](int v, int r) { earlier[v][r] = sums[v][r]; });
  }
}

template <class T, int Locality, int Vectors>
void broadcast_tile(Broadcast& b) {
  constexpr int kRows = kShape<T>.rows, kFours = kShape<T>.fours();
  Vec sums[Vectors][kRows];
  UNROLL for (int v = 0; v < Vectors; ++v) UNROLL for (int r = 0; r < kRows; ++r) sums[v][r] = Vec{};
  if constexpr (Operand<T>::kChained) sum_in_one_pass<T, Locality>(sums, b);
  else sum_by_quarters<T, Locality>(sums, b);
  Vec* const carry = b.carry;
  float* const out = b.out;
  const int64_t out_stride = b.out_stride;
  const bool resumes = b.resumes;
  UNROLL for (int v = 0; v < Vectors; ++v) UNROLL for (int four = 0; four < kFours; ++four) {
    const int r = 4 * four, other = r + 2 < kRows ? r + 2 : r;
    Vec total = sum_quarters(sums[v][r], sums[v][r + 1], sums[v][other], sums[v][other + 1]);
    if (resumes) total = carry[v * kFours + four] + total;
    if (!out) carry[v * kFours + four] = total;
    else
      UNROLL for (int t = 0; t < kQuarters; ++t)
          write(out + (v * kQuarters + t) * out_stride + r, quarter_of(total, t));
  }
  b.x += Vectors * kQuarters * b.steps;
  b.carry += Vectors * kFours;
  b.ahead += b.prefetch_step * b.steps;
  if (out) b.out += Vectors * kQuarters * out_stride;
}

template <class T, int Locality, int Vectors = kShape<T>.vectors>
INLINE void broadcast_tiles(Broadcast& b, int64_t vectors) {
  for (; vectors >= Vectors; vectors -= Vectors) broadcast_tile<T, Locality, Vectors>(b);
  if constexpr (Vectors > 1) broadcast_tiles<T, Locality, Vectors - 1>(b, vectors);
}

// Points `b` at one slab of the rows that `row_at` gives, and copies the steps that cannot be read in place.
template <class T>
INLINE void aim(Broadcast& b, Vec* copy, auto row_at, int64_t depth, int64_t first, int64_t steps) {
  using O = Operand<T>;
  constexpr int kRows = kShape<T>.rows;
  const int64_t whole = std::min(steps, depth / O::kCount - first);
  const char* rows[kRows];
  UNROLL for (int r = 0; r < kRows; ++r) b.rows[r] = rows[r] = row_at(r) + first * O::kBytes;
  b.steps = steps;
  b.whole = O::kChained ? whole : 0;
  b.copy = copy;
  b.resumes = first > 0;
  for (int64_t offset = b.whole * O::kBytes; offset < whole * O::kBytes; offset += O::kBytes)
    UNROLL for (int r = 0; r < kRows; ++r, ++copy) copy[0] = O::load(rows[r] + offset);
  if (whole < steps)
    for (const char* row : rows) *copy++ = O::gather(row + whole * O::kBytes, sizeof(T), depth % O::kCount);
}

template <class T>
void in_blocks(const Piece& piece) {
  using O = Operand<T>;
  constexpr BroadcastShape shape = kShape<T>;
  const Tensor& matrix = piece.weight.matrix;
  const int64_t depth = piece.plan.depth(), vectors = ceil_div(piece.count, kQuarters);
  const Vec* tokens = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]);
  float* sums = piece.worker[piece.plan.sums];
  Vec copy[kMaxSlabSteps * shape.rows];
  Broadcast b;
  b.out_stride = kFinishedStride;
  b.prefetch_step = ceil_div(O::kBytes, ceil_div(vectors, shape.vectors));
  for (int64_t strip = piece.begin; strip < piece.end; strip += shape.carried_columns()) {
    const int64_t end = std::min(strip + shape.carried_columns(), piece.end);
    each_slab<T>(depth, [&](int64_t first, int64_t steps) {
      const bool is_last = (first + steps) * O::kCount >= depth;
      const char* after = is_last ? matrix.at(end) : matrix.at(strip) + (first + steps) * O::kBytes;
      b.carry = piece.worker[piece.plan.carry];
      for (int64_t part = strip; part < end; part += shape.finished_columns) {
        const int64_t width = std::min(shape.finished_columns, end - part);
        const int64_t share = ceil_div(piece.count, ceil_div(width, shape.rows));
        for (int64_t row = part, token = 0; row < part + width; row += shape.rows) {
          for (int64_t last = std::min(token + share, piece.count); is_last && token < last; ++token)
            piece.prefetch_output(token, part, width);
          aim<T>(
              b, copy, [&](int r) { return matrix.at(std::min(row + r, end - 1)); }, depth, first, steps);
          b.x = tokens + first * vectors * kQuarters;
          b.out = is_last ? sums + row - part : nullptr;
          b.ahead = row + shape.rows < end ? shape.rows * matrix.stride[0] : after - b.rows[0];
          broadcast_tiles<T, O::kChained ? 3 : 2>(b, vectors);
        }
        if (is_last) piece.finish(sums, kFinishedStride, part, width);
      }
    });
  }
}

template <class T>
void in_streams(const Piece& piece) {
  const int64_t depth = piece.plan.depth(), vectors = ceil_div(piece.count, kQuarters);
  Vec copy[kChainedRows];
  Broadcast b;
  b.prefetch_step = sizeof(Vec);
  along_streams<kChainedRows>(piece, vectors * kQuarters, [&](auto row_at, float* out, int64_t out_stride) {
    b.x = reinterpret_cast<Vec*>(piece.worker[piece.plan.tokens]);
    b.out_stride = out_stride;
    each_slab<T>(depth, [&](int64_t first, int64_t steps) {
      aim<T>(b, copy, row_at, depth, first, steps);
      b.carry = piece.worker[piece.plan.carry];
      b.out = (first + steps) * Operand<T>::kCount >= depth ? out : nullptr;
      b.ahead = kPrefetchBytes;
      if (tuning.cache_level == 2) broadcast_tiles<T, 2>(b, vectors);
      else if (tuning.cache_level == 1) broadcast_tiles<T, 3>(b, vectors);
      else broadcast_tiles<T, 0>(b, vectors);
    });
  });
}

}  // namespace

void pack_for_broadcast(const Piece& piece) {
  with_operand(piece.plan, piece.weight, piece.plan.x.dtype,
               [&]<class T>(T) { pack_quarters<T>(piece, is_chained(piece.plan, piece.weight)); });
}

void multiply_by_broadcast(const Piece& piece) {
  with_operand(piece.plan, piece.weight, piece.weight.matrix.dtype, [&]<class T>(T) {
    if constexpr (Operand<T>::kChained)
      if (piece.count <= kStreamedTokens) return in_streams<T>(piece);
    if constexpr (kCanBroadcast) in_blocks<T>(piece);
  });
}

}  // namespace gs
