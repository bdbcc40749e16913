// The write into an 8-bit cache. attention.cpp reads it.
#include "runtime/call.h"
#include "simd/bytes.h"

namespace gs {
namespace {

// Stores one head's codes, `step` bytes apart, and returns their scale.
float quantise_head(char* to, int64_t step, const float* x, int64_t count) {
  float scale = int8_scale(x, count);
  for (int64_t i = 0; i < count; i += kLanes) {
    Bytes codes = low_bytes(nearest(load(x + i) / scale));
    if (step == 1 && i + kLanes <= count) write(to + i, codes);
    else
      for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, count - i); ++lane) to[(i + lane) * step] = codes[lane];
  }
  return scale;
}

KERNEL(quantised_cache_write) {
  Tensor keys = call.input(floating, {any, any, any});
  int64_t tokens = keys.shape[0], kv_heads = keys.shape[1], head_dim = keys.shape[2];
  Tensor values = call.input(keys.dtype, {tokens, kv_heads, head_dim}), slots = call.input(Dtype::i64, {tokens});
  Tensor key_cache = call.updated(Dtype::i8, {any, kv_heads, head_dim, any});
  int64_t blocks = key_cache.shape[0], block_size = key_cache.shape[3];
  Tensor value_cache = call.updated(Dtype::i8, {blocks, kv_heads, block_size, head_dim});
  Tensor scales = call.updated(Dtype::f32, {blocks, kv_heads, 2, block_size});
  accept(blocks * kv_heads * head_dim * block_size > 0);
  auto head = call.scratch(head_dim);

  call.launch(tokens * kv_heads * head_dim * 4, [=](const Worker& worker) {
    float* x = worker[head];
    for (int64_t token = 0; token < tokens; ++token)
      checked("slot_mapping", slots.integer(token), -1, blocks * block_size);
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      int64_t slot = slots.integer(token), block = slot / block_size, offset = slot % block_size;
      for (int64_t h = 0; h < kv_heads && slot >= 0; ++h) {
        load_row(x, row_of(keys, token, h), head_dim);
        write(scales.at(block, h, 0, offset),
              quantise_head(key_cache.at(block, h, 0, offset), key_cache.stride[2], x, head_dim));
        load_row(x, row_of(values, token, h), head_dim);
        write(scales.at(block, h, 1, offset),
              quantise_head(value_cache.at(block, h, offset), value_cache.stride[3], x, head_dim));
      }
    }
  });
}

}  // namespace
}  // namespace gs
