#include "elements.h"
#include "runtime/call.h"

namespace gs {
namespace {

KERNEL(rope_join) {
  Tensor plain = call.input(floating, {any, any, any});
  int64_t tokens = plain.shape[0], heads = plain.shape[1], rank = plain.shape[2];
  Tensor turning = call.input(plain.dtype, {tokens, heads, any}), angles = call.input(Dtype::f32, {tokens, 2, any});
  int64_t pairs = angles.shape[2];
  accept(turning.shape[2] == 2 * pairs);
  bool interleaved = call.flag();
  Tensor out = call.output(plain.dtype, {tokens, heads, rank + 2 * pairs});
  auto given = call.scratch(2 * pairs), rotated = call.scratch(2 * pairs);
  auto cosines = call.scratch(pairs), sines = call.scratch(pairs);

  call.launch(tokens * heads * (rank + 2 * pairs), [=](const Worker& worker) {
    float *x = worker[given], *y = worker[rotated], *cos = worker[cosines], *sin = worker[sines];
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      load_row(cos, row_of(angles, token, 0), pairs);
      load_row(sin, row_of(angles, token, 1), pairs);
      for (int64_t head = 0; head < heads; ++head) {
        copy_row(row_of(out, token, head), row_of(plain, token, head), rank);
        load_row(x, row_of(turning, token, head), 2 * pairs);
        for (int64_t i = 0; i < pairs; ++i) {
          float a = x[interleaved ? 2 * i : i], b = x[interleaved ? 2 * i + 1 : pairs + i];
          y[i] = a * cos[i] - b * sin[i];
          y[pairs + i] = b * cos[i] + a * sin[i];
        }
        store_row(row_of(out, token, head, rank), y, 2 * pairs);
      }
    }
  });
}

KERNEL(latent_cache_write) {
  Tensor entries = call.input(floating, {any, any});
  int64_t tokens = entries.shape[0], width = entries.shape[1];
  Tensor slots = call.input(Dtype::i64, {tokens}), cache = call.updated(entries.dtype, {any, any, width});
  int64_t blocks = cache.shape[0], block_size = cache.shape[1];
  accept(blocks * block_size * width > 0);

  call.launch(tokens * width, [=](const Worker& worker) {
    for (int64_t token = 0; token < tokens; ++token)
      checked("slot_mapping", slots.integer(token), -1, blocks * block_size);
    for (auto [token, end] = worker.share(tokens); token < end; ++token)
      if (int64_t slot = slots.integer(token); slot >= 0)
        copy_row(row_of(cache, slot / block_size, slot % block_size), row_of(entries, token), width);
  });
}

}  // namespace
}  // namespace gs
