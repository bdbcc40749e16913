#include "vocabulary.h"

namespace gs {
namespace {

KERNEL(apply_penalties) {
  Tensor logits = logits_input(call);
  int64_t rows = logits.shape[0], vocab = logits.shape[1];
  Tensor history = call.input(Dtype::i64, {rows, any});
  Tensor lengths = call.input(Dtype::i64, {rows}), prompt_lens = call.input(Dtype::i64, {rows});
  Tensor repetitions = call.input(Dtype::f32, {rows}), frequencies = call.input(Dtype::f32, {rows});
  Tensor presences = call.input(Dtype::f32, {rows});
  Tensor banned = call.input(Dtype::i64, {rows, any}), until = call.input(Dtype::i64, {rows, banned.shape[1]});
  Tensor allowed = call.optional(Dtype::i64, {rows, any});
  Tensor out = call.output(Dtype::f32, {rows, vocab});
  auto values = call.scratch(vocab);
  auto tallies = call.scratch<int32_t>(vocab);

  call.launch(work_in(logits), [=](const Worker& worker) {
    constexpr int32_t kApplied = -1;
    float* x = worker[values];
    int32_t* counts = worker[tallies];  // only the entries that are needed are cleared
    for (auto [next, end] = worker.share(rows); next < end; ++next) {
      int64_t row = next, prompt = prompt_lens.integer(row);
      int64_t length = checked("lengths", lengths.integer(row), 0, history.shape[1] + 1);
      float repetition = repetitions.real(row), frequency = frequencies.real(row), presence = presences.real(row);
      auto each_token = [&](int64_t from, auto visit) {
        for (int64_t i = std::max<int64_t>(from, 0); i < length; ++i)
          if (int64_t id = history.integer(row, i); id >= 0 && id < vocab) visit(x[id], counts[id]);
      };
      load_row(x, row_of(logits, row), vocab);
      if (repetition != 1 || frequency != 0 || presence != 0) {
        each_token(0, [](float&, int32_t& count) { count = 0; });
        each_token(prompt, [](float&, int32_t& count) { ++count; });
        each_token(0, [&](float& logit, int32_t& count) {
          if (count == kApplied) return;
          logit = logit < 0 ? logit * repetition : logit / repetition;
          if (count > 0) logit = logit - count * frequency - presence;
          count = kApplied;
        });
      }
      for (int64_t i = 0; i < banned.shape[1]; ++i)
        if (int64_t id = banned.integer(row, i); id >= 0 && id < vocab && length - prompt < until.integer(row, i))
          x[id] = -kInf;
      bool is_limited = false;
      for (int64_t i = 0; i < allowed.shape[1]; ++i)
        if (int64_t id = allowed.integer(row, i); id >= 0 && id < vocab) {
          if (!std::exchange(is_limited, true)) std::fill_n(counts, vocab, 0);
          counts[id] = 1;
        }
      for (int64_t id = 0; is_limited && id < vocab; ++id) x[id] = counts[id] ? x[id] : -kInf;
      store_row(row_of(out, row), x, vocab);
    }
  });
}

}  // namespace
}  // namespace gs
