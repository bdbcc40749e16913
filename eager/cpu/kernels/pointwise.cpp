// One function of up to three tensors, a run of elements at a time. It is on floats if any tensor is floating.
#include <array>

#include "activations.h"
#include "elements.h"
#include "runtime/call.h"
#include "simd/exponential.h"

namespace gs {
namespace {

constexpr int64_t kRun = 512;

template <class Number>
struct Function {
  std::string_view kind;
  size_t inputs;
  void (*apply)(Number* a, const Number* b, const Number* c, int64_t count);  // into a
};

// clang-format off
#define LANES(kind, inputs, result) {kind, inputs, [](float* x, const float* y, const float* z, int64_t count) { \
  for (int64_t i = 0; i < count; i += kLanes) {                                                                  \
    [[maybe_unused]] Vec a = load(x + i), b = inputs > 1 ? load(y + i) : a, c = inputs > 2 ? load(z + i) : a;    \
    store(x + i, result);                                                                                        \
  }}}
#define EACH(kind, inputs, result) {kind, inputs, [](auto* x, const auto* y, const auto* z, int64_t count) {     \
  for (int64_t i = 0; i < count; ++i) {                                                                          \
    [[maybe_unused]] auto a = x[i], b = inputs > 1 ? y[i] : a, c = inputs > 2 ? z[i] : a;                        \
    x[i] = result;                                                                                               \
  }}}
#define ON_BOTH EACH("copy", 1, a), EACH("where", 3, a != 0 ? b : c), EACH("eq", 2, a == b), EACH("ne", 2, a != b), \
  EACH("lt", 2, a < b), EACH("le", 2, a <= b), EACH("minimum", 2, a < b || a != a ? a : b),                         \
  EACH("maximum", 2, a > b || a != a ? a : b)

INLINE Vec sigmoid(Vec x) { return x < -87.0f ? Vec{} : 1.0f / (1.0f + exp(-x)); }

INLINE Vec unbounded_exp(Vec x) {
  Vec root = exp(x * 0.5f);
  return x > 88.0f ? root * root : exp(x);
}

const Function<float> kOnFloats[] = {
    ON_BOTH,
    LANES("add", 2, a + b), LANES("sub", 2, a - b), LANES("mul", 2, a * b), LANES("div", 2, a / b),
    LANES("neg", 1, -a), EACH("abs", 1, std::abs(a)), EACH("pow", 2, std::pow(a, b)),
    EACH("sqrt", 1, std::sqrt(a)), EACH("rsqrt", 1, 1 / std::sqrt(a)),
    LANES("exp", 1, unbounded_exp(a)), EACH("log", 1, std::log(a)),
    EACH("sin", 1, std::sin(a)), EACH("cos", 1, std::cos(a)), LANES("tanh", 1, tanh(a)),
    EACH("softplus", 1, a > 20 ? a : std::log1p(std::exp(a))),
    LANES("sigmoid", 1, sigmoid(a)), LANES("silu", 1, silu(a)), LANES("relu", 1, relu(a)),
    LANES("gelu", 1, gelu(a)), LANES("gelu_tanh", 1, gelu_tanh(a)),
};

// Unsigned arithmetic wraps around, as torch's does.
const Function<int64_t> kOnIntegers[] = {
    ON_BOTH,
    EACH("add", 2, uint64_t(a) + b), EACH("sub", 2, uint64_t(a) - b), EACH("mul", 2, uint64_t(a) * b),
    EACH("neg", 1, -uint64_t(a)), EACH("abs", 1, a < 0 ? -uint64_t(a) : a),
    EACH("and", 2, a & b), EACH("or", 2, a | b),
    EACH("index", 3, checked("an index", a, b, c) + (a < 0 ? c : 0)),
};
// clang-format on

template <class Number, size_t Count>
void launch(Call& call, const Function<Number> (&functions)[Count], std::string_view kind, const Tensor& out,
            const std::array<Tensor, 3>& inputs) {
  const Function<Number>* function = std::ranges::find(functions, kind, &Function<Number>::kind);
  accept(function != std::end(functions));
  for (size_t input = 0; input < inputs.size(); ++input) accept(bool(inputs[input]) == (input < function->inputs));
  int64_t width = out.shape[3], rows = rows_of(out), runs = ceil_div(width, kRun);
  std::array scratch{call.scratch<Number>(kRun), call.scratch<Number>(kRun), call.scratch<Number>(kRun)};

  call.launch(rows * width / 2, [=](const Worker& worker) {
    Number* numbers[] = {worker[scratch[0]], worker[scratch[1]], worker[scratch[2]]};
    bool shares_rows = rows >= runs;
    Range own = shares_rows ? Range{0, runs} : worker.share(runs);
    each_row(out, shares_rows ? worker.share(rows) : Range{0, rows}, [&](int64_t i, int64_t j, int64_t k) {
      for (int64_t at = own.begin * kRun; at < own.end * kRun; at += kRun) {
        int64_t count = std::min(kRun, width - at);
        for (size_t input = 0; input < function->inputs; ++input)
          load_elements(numbers[input], row_of(inputs[input], i, j, k, at), count);
        function->apply(numbers[0], numbers[1], numbers[2], count);
        store_elements(row_of(out, i, j, k, at), numbers[0], count);
      }
    });
  });
}

KERNEL(map_elements) {
  Tensor out = call.updated(Dtype::any_dtype, {any, any, any, any});
  std::string_view kind = call.text();
  std::array<Tensor, 3> inputs;
  bool has_floats = is_floating(out.dtype);
  for (Tensor& input : inputs) {
    input = call.optional(Dtype::any_dtype, {out.shape[0], out.shape[1], out.shape[2], out.shape[3]});
    has_floats |= input && is_floating(input.dtype);
  }
  if (has_floats) launch(call, kOnFloats, kind, out, inputs);
  else launch(call, kOnIntegers, kind, out, inputs);
}

}  // namespace
}  // namespace gs
