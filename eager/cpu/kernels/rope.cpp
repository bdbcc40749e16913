#include "angles.h"
#include "norms.h"
#include "runtime/call.h"

namespace gs {
namespace {

KERNEL(rope_angles) {
  Tensor positions = call.input(Dtype::i64, {any}), inv_freq = call.input(floating, {any});
  float scale = call.number();
  int64_t tokens = positions.shape[0], pairs = inv_freq.shape[0];
  Tensor out = call.output(Dtype::f32, {tokens, 2, pairs});
  auto frequencies = call.scratch(pairs);

  call.launch(tokens * pairs * 32, [=](const Worker& worker) {
    load_row(worker[frequencies], row_of(inv_freq), pairs);
    for (auto [token, end] = worker.share(tokens); token < end; ++token)
      write_angles(out, token, positions.integer(token), worker[frequencies], scale);
  });
}

// Rotates the pairs (a[i * Step], b[i * Step]). The compiler vectorises it.
template <int Step>
void rotate(float* __restrict a, float* __restrict b, const float* cos, const float* sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    float x = a[i * Step], y = b[i * Step];
    a[i * Step] = x * cos[i] - y * sin[i];
    b[i * Step] = y * cos[i] + x * sin[i];
  }
}

// Reads the options that both ops end in. Without slots, each token has a block of its own.
void plan_rotation(Call& call, const Tensor& qkv, int64_t kv_heads, int64_t head_dim, Tensor slots, Tensor keys,
                   Tensor values) {
  int64_t tokens = qkv.shape[0];
  Tensor angles = call.optional(Dtype::f32, {tokens, 2, any});
  bool interleaved = call.flag();
  Tensor q_norm = call.optional(qkv.dtype, {head_dim}), k_norm = call.optional(qkv.dtype, {head_dim});
  float eps = call.number(), norm_offset = call.number();
  int64_t pairs = angles.shape[2], key_head_step = call.flag() ? 2 : 1;  // from one key head to the next
  accept(head_dim > 0 && qkv.shape[1] % head_dim == 0 && 2 * pairs <= head_dim);
  accept(kv_heads > 0 && kv_heads <= (qkv.shape[1] / head_dim - 1) / 2);
  int64_t heads = qkv.shape[1] / head_dim - 2 * kv_heads, block_size = slots ? keys.shape[3] : 1;
  Tensor q = call.output(qkv.dtype, {tokens, heads, head_dim});
  for (Tensor* part : {&keys, &values})
    if (!slots) *part = call.output(qkv.dtype, {tokens, kv_heads, head_dim});
  auto head = call.scratch(head_dim), weight = call.scratch(head_dim);
  auto cosines = call.scratch(pairs), sines = call.scratch(pairs);

  call.launch(tokens * qkv.shape[1] * 3, [=](const Worker& worker) {
    float *x = worker[head], *cos = worker[cosines], *sin = worker[sines];
    for (int64_t token = 0; slots && token < tokens; ++token)
      checked("slot_mapping", slots.integer(token), -1, keys.shape[0] * block_size);
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      if (angles) {
        load_row(cos, row_of(angles, token, 0), pairs);
        load_row(sin, row_of(angles, token, 1), pairs);
      }
      auto rotated = [&, token = token](int64_t index, const Tensor& norm) {
        load_row(x, row_of(qkv, token, index * head_dim), head_dim);
        if (norm) {
          load_weights(worker[weight], norm, norm_offset);
          normalise(x, worker[weight], head_dim, eps);
        }
        if (interleaved) rotate<2>(x, x + 1, cos, sin, pairs);
        else rotate<1>(x, x + pairs, cos, sin, pairs);
        return x;
      };
      for (int64_t h = 0; h < heads; ++h) store_row(row_of(q, token, h), rotated(h, q_norm), head_dim);
      int64_t slot = slots ? slots.integer(token) : token, block = slot / block_size, offset = slot % block_size;
      for (int64_t h = 0; h < kv_heads && slot >= 0; ++h) {
        store_row({keys.at(block, h, 0, offset), keys.dtype, keys.stride[2]},
                  rotated(heads + key_head_step * h, k_norm), head_dim);
        load_row(x, row_of(qkv, token, (heads + key_head_step * h + (key_head_step == 2 ? 1 : kv_heads)) * head_dim),
                 head_dim);
        store_row(row_of(values, block, h, offset), x, head_dim);
      }
    }
  });
}

KERNEL(rope_heads) {
  Tensor qkv = call.input(floating, {any, any});
  int64_t kv_heads = call.integer(), head_dim = call.integer();
  plan_rotation(call, qkv, kv_heads, head_dim, {}, {}, {});
}

KERNEL(rope_cache_write) {
  Tensor qkv = call.input(floating, {any, any});
  Tensor slots = call.input(Dtype::i64, {qkv.shape[0]}), keys = call.updated(qkv.dtype, {any, any, any, any});
  auto [blocks, kv_heads, head_dim, block_size] = keys.shape;
  accept(blocks * block_size > 0);
  Tensor values = call.updated(qkv.dtype, {blocks, kv_heads, block_size, head_dim});
  plan_rotation(call, qkv, kv_heads, head_dim, slots, keys, values);
}

}  // namespace
}  // namespace gs
