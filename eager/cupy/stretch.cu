// One block a token.
extern "C" __global__ void stretched_angles(View out, View positions, View starts, View prompt_lens, View inv_freq,
                                            i64 is_doubling, double base, i64 trained, double factor, i64 unit) {
  i64 token = blockIdx.x, pairs = inv_freq.shape[0], position = positions.integer(token);
  u64 earlier = 0;
  block_for(1, prompt_lens.shape[0], [&](i64 row) { earlier += starts.integer(row) <= token; });
  double length = larger(larger(prompt_lens.integer(block_sum(earlier)), position + 1), trained);
  double alpha = is_doubling ? 1 : factor * (length / trained - 1) + 1;
  for (double limit = factor * trained * (1 + 1e-12); is_doubling && length > limit; limit *= 2) alpha = 2 * alpha + 1;
  float scale = is_doubling ? 1 + 0.1 * log(length / unit) : 1;
  double exponent = -(log(base) + log(alpha) * pairs / (pairs - 1)) / pairs;
  block_for(0, pairs, [&](i64 pair) {
    float angle = float(position) * (alpha > 1 ? float(exp(exponent * pair)) : inv_freq.as_float(pair, 0));
    out.at<float>(token, 0, pair) = cosf(angle) * scale;
    out.at<float>(token, 1, pair) = sinf(angle) * scale;
  });
}
