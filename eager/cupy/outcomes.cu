// One block.
extern "C" __global__ void step_outcomes(View out, View tokens, View finish, View scores) {
  block_for(0, tokens.shape[0], [&](i64 row) {
    i64 token = tokens.integer(row);
    bool is_valid = token >= 0 && token < scores.shape[1] && scores.real(row, token) > -infinity();
    out.integer(row, 0) = token;
    out.integer(row, 1) = finish.integer(row);
    out.integer(row, 2) = !is_valid;
  });
}
