#include <cmath>

#include "angles.h"
#include "packing.h"
#include "runtime/call.h"

namespace gs {
namespace {

KERNEL(stretched_rope_angles) {
  Tensor positions = call.input(Dtype::i64, {any}), starts = call.input(Dtype::i64, {any});
  int64_t tokens = positions.shape[0], rows = starts.shape[0] - 1;
  accept(rows > 0);
  Tensor prompt_lens = call.input(Dtype::i64, {rows}), inv_freq = call.input(floating, {any});
  std::string_view rule = call.text();
  double base = call.number();
  int64_t trained = call.integer(), pairs = inv_freq.shape[0];
  double factor = call.number();
  int64_t unit = call.integer();
  bool is_doubling = rule == "doubling";
  accept((is_doubling || rule == "dynamic") && pairs > 1 && base > 0 && trained > 0 && factor > 0 && unit > 0);
  Tensor out = call.output(Dtype::f32, {tokens, 2, pairs});
  auto frequencies = call.scratch(pairs);

  call.launch(tokens * pairs * 32, [=](const Worker& worker) {
    check_query_starts(starts, tokens);
    float* frequency = worker[frequencies];
    double last_alpha = -1;
    int64_t row = 0;
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      while (row + 1 < rows && starts.integer(row + 1) <= token) ++row;
      double length = std::max({prompt_lens.integer(row), positions.integer(token) + 1, trained});
      double alpha = is_doubling ? 1 : factor * (length / trained - 1) + 1;
      for (double limit = factor * trained * (1 + 1e-12); is_doubling && length > limit; limit *= 2)
        alpha = 2 * alpha + 1;
      float scale = is_doubling ? 1 + 0.1 * std::log(length / unit) : 1;
      if (std::exchange(last_alpha, alpha) != alpha) {
        load_row(frequency, row_of(inv_freq), pairs);
        double stretched = base * std::pow(alpha, pairs / (pairs - 1.0));
        for (int64_t i = 0; alpha > 1 && i < pairs; ++i) frequency[i] = std::pow(stretched, -double(i) / pairs);
      }
      write_angles(out, token, positions.integer(token), frequency, scale);
    }
  });
}

KERNEL(long_rope_angles) {
  Tensor positions = call.input(Dtype::i64, {any}), starts = call.input(Dtype::i64, {any});
  int64_t tokens = positions.shape[0], rows = starts.shape[0] - 1;
  accept(rows > 0);
  Tensor lengths = call.input(Dtype::i64, {rows}), short_freq = call.input(floating, {any});
  Tensor long_freq = call.input(short_freq.dtype, {short_freq.shape[0]});
  int64_t trained = call.integer(), pairs = short_freq.shape[0];
  float scale = call.number();
  Tensor out = call.output(Dtype::f32, {tokens, 2, pairs});
  auto frequencies = call.scratch(pairs);

  call.launch(tokens * pairs * 32, [=](const Worker& worker) {
    check_query_starts(starts, tokens);
    int64_t row = 0;
    for (auto [token, end] = worker.share(tokens); token < end; ++token) {
      while (row + 1 < rows && starts.integer(row + 1) <= token) ++row;
      bool is_long = lengths.integer(row) > trained || positions.integer(token) >= trained;
      load_row(worker[frequencies], row_of(is_long ? long_freq : short_freq), pairs);
      write_angles(out, token, positions.integer(token), worker[frequencies], scale);
    }
  });
}

}  // namespace
}  // namespace gs
