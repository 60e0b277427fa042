// What programs compute, as the float64 oracle reads their graphs.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "ir/harness.hpp"
#include "support/oracle.hpp"

namespace fusemm::ir::harness {
namespace {

using Numbers = std::vector<double>;
using Wide = long double;

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

/// All results' elements in a row. Each tensor holds `elements`, or 1, 2, 3 and so on. Scalars are 0.
Numbers computed(const std::string& program, const Numbers& elements = {}) {
  const Graph graph = build(program);
  std::vector<test::HostTensor> tensors(graph.argument_names.size());
  for (const Node& node : graph.nodes) {
    if (node.op != Op::input) continue;
    test::HostTensor& tensor = tensors[node.attributes[0]] = test::HostTensor(node.dtype, node.shape);
    for (int at = 0; at < tensor.size(); ++at) tensor.set(at, elements.empty() ? at + 1 : elements.at(at));
  }
  Numbers all;
  for (const auto& result : test::expected_results(graph, tensors, Numbers(tensors.size()))) {
    for (const test::Estimate& element : result) all.push_back(element.value);
  }
  return all;
}

/// To a relative error, however small the value: a form that cancels fails this in its tail.
bool is_close(double actual, Wide wanted) {
  const auto rounded = static_cast<double>(wanted);
  if (!std::isfinite(rounded)) return actual == rounded || (std::isnan(actual) && std::isnan(rounded));
  return std::abs(actual - rounded) <= 1e-11 * std::abs(rounded) + 1e-300;
}

Wide logistic(Wide x) { return 1 / (1 + std::exp(-x)); }
Wide smooth_relu(Wide x) { return x > 0 ? x + std::log1p(std::exp(-x)) : std::log1p(std::exp(x)); }
Wide ramp(Wide x) { return std::clamp<Wide>(x + 3, 0, 6) / 6; }

struct Curve {
  const char* program;
  Wide (*reference)(Wide);
};

const Curve kCurves[] = {
    {"gelu(x)", [](Wide x) { return x * std::erfc(-x / std::sqrt(2.0L)) / 2; }},
    {"gelu(x, approximate='tanh')",
     [](Wide x) {
       return x * logistic(std::sqrt(8 / std::numbers::pi_v<Wide>) * (x + 0.044715L * x * x * x));
     }},
    {"silu(x)", [](Wide x) { return x * logistic(x); }},
    {"relu(x)", [](Wide x) { return x < 0 ? 0 : x; }},
    {"leaky_relu(x, 3.0)", [](Wide x) { return x < 0 ? 3 * x : x; }},
    {"elu(x, 0.5)", [](Wide x) { return x < 0 ? std::expm1(x) / 2 : x; }},
    {"softplus(x)", [](Wide x) { return x > 20 ? x : smooth_relu(x); }},
    {"softplus(x, 0.5, inf)", [](Wide x) { return 2 * smooth_relu(x / 2); }},
    {"logsigmoid(x)", [](Wide x) { return -smooth_relu(-x); }},
    {"mish(x)", [](Wide x) { return x * std::tanh(smooth_relu(x)); }},
    {"hardsigmoid(x)", ramp},
    {"hardswish(x)", [](Wide x) { return x * ramp(x); }},
    {"clamp(x, -1, 2)", [](Wide x) { return std::clamp<Wide>(x, -1, 2); }},
    {"sign(x)", [](Wide x) { return x == 0 || std::isnan(x) ? x : std::copysign(1.0L, x); }},
    {"ceil(x)", [](Wide x) { return std::ceil(x); }},
    {"trunc(x)", [](Wide x) { return std::trunc(x); }},
    {"log2(x)", [](Wide x) { return std::log2(x); }},
    {"log10(x)", [](Wide x) { return std::log10(x); }},
    {"exp2(x)", [](Wide x) { return std::exp2(x); }},
    {"tan(x)", [](Wide x) { return std::tan(x); }},
    {"atan(x)", [](Wide x) { return std::atan(x); }},
    {"hypot(x, 3)", [](Wide x) { return std::hypot(x, 3.0L); }},
    {"sinh(x)", [](Wide x) { return std::sinh(x); }},
    {"cosh(x)", [](Wide x) { return std::cosh(x); }},
    {"asinh(x)", [](Wide x) { return std::asinh(x); }},
    {"acosh(x)", [](Wide x) { return std::acosh(x); }},
    {"atanh(x)", [](Wide x) { return std::atanh(x); }},
    {"celu(x, 2)", [](Wide x) { return x < 0 ? 2 * std::expm1(x / 2) : x; }},
    {"x ** 0", [](Wide x) { return std::pow(x, 0); }},
    {"x ** 3", [](Wide x) { return std::pow(x, 3); }},
    {"x ** 4", [](Wide x) { return std::pow(x, 4); }},
    {"(x - 4) ** -2", [](Wide x) { return std::pow(x - 4, -2); }},
    {"x / -0.25", [](Wide x) { return x / -0.25L; }},
};

TEST(Values, FunctionsAreRightOverTheirWholeRange) {
  Numbers points = {0, kNan, kInf, -kInf};
  for (const double size : {1e-300, 1e-30, 1e-9, 1e-3, 0.5,   1.0,   2.5, 3.0,  6.0,   11.0,
                            19.0,   21.0,  37.0, 90.0, 650.0, 800.0, 1e5, 1e20, 1e160, 1e308}) {
    points.insert(points.end(), {size, -size});
  }
  for (const Curve& curve : kCurves) {
    const Numbers values = computed("x = f64_" + std::to_string(points.size()) + ";" + curve.program, points);
    for (std::size_t at = 0; at < points.size(); ++at) {
      EXPECT_PRED2(is_close, values[at], curve.reference(points[at]))
          << curve.program << " at " << points[at];
    }
  }
}

struct Example {
  const char* program;
  Numbers elements;
  Numbers expected;
};

const Example kExamples[] = {
    // Reductions
    {"softmax(f64_3, 0)", {1e15, 1e15 + 1, -kInf}, {0.2689414213699951, 0.7310585786300049, 0}},
    {"log_softmax(f64_2, 0)", {1e15, 1e15 + 1}, {-1.3132616875182228, -0.3132616875182228}},
    {"x = f64_3; var(x), var(x, False), x.std(0, ddof=2)",
     {1e9, 1e9 + 3, 1e9 + 6},
     {9, 6, 3 * std::numbers::sqrt2}},
    {"layer_norm(f64_2, 2, 3, 1, eps=0)", {1e9, 1e9 + 4}, {-2, 4}},
    {"rms_norm(f64_2, 2, eps=11)", {1, 7}, {1.0 / 6, 7.0 / 6}},
    {"x = f64_0; sum(x), mean(x), logsumexp(x)", {}, {0, kNan, -kInf}},
    {"x = f32_2x2; argmax(x), argmin(x, 0), any(x, 1), all(x, 1)", {0, 5, 5, 5}, {1, 0, 0, 1, 1, 0, 1}},
    // Products
    {"f32_2 @ f32_2x1x2x2, f32_1x0 @ f32_0x2 + 1", {}, {7, 10, 19, 22, 1, 1}},
    {"x = f32_1x1; addmm(x * nan, x, x, alpha=2, beta=beta), addmm(x, x, x, beta=3)", {}, {2, 4}},
    {"x = f16_1x1; (x @ x).float(), (x @ x).half().float()", {47}, {2209, 2208}},
    // Layout
    {"x = f32_2x3; x[:, ::-2], x[-1, -9:2], flip(x)[0]", {}, {3, 1, 6, 4, 4, 5, 6, 5, 4}},
    {"x = f32_1x2x3; x.permute(2, 0, 1).permute(0, 2, 1), x.movedim((2, 0), (0, 1))",
     {},
     {1, 4, 2, 5, 3, 6, 1, 4, 2, 5, 3, 6}},
    {"x = f32_2; stack([x, -x, x * 2], 1), narrow(x, 0, -1, 1)", {}, {1, -1, 2, 2, -2, 4, 2}},
    {"x = f32_2x2; tril(x), triu(x, 1), outer(x[0], x[1])", {}, {1, 0, 3, 4, 0, 2, 0, 0, 3, 4, 6, 8}},
    {"arange(5, -2, -3), arange(3) ** 5, 7 - arange(2) / 2", {}, {5, 2, -1, 0, 1, 32, 7, 6.5}},
    // Conditions and numbers
    {"x = f32_3; isnan(x), isinf(x), isfinite(x), x.bool()",
     {kNan, -kInf, 0},
     {1, 0, 0, 0, 1, 0, 0, 0, 1, 1, 1, 0}},
    {"a = f32_3 > 1; b = f32_3 < 3; a & b, a ^ b, ~a | ~b", {}, {0, 1, 0, 1, 0, 1, 1, 0, 1}},
    {"x = f16_3 * 2; isinf(x), nan_to_num(x, 7)", {40000, kNan, 1}, {1, 0, 0, 65504, 7, 2}},
    {"masked_fill(int8_1, True, -2.7), int8_1 * 200, uint8_1 - 2 > 0, int32_1 + 2 ** 32",
     {},
     {-2, -56, 1, 1}},
    {"True + True, round(2.5), maximum(1, nan), where(1 < 2, 3, 4.5), abs(-2), 7 / 2",
     {},
     {2, 2, kNan, 3, 2, 3.5}},
};

TEST(Values, ExamplesGiveWhatPyTorchWould) {
  for (const Example& example : kExamples) {
    const Numbers values = computed(example.program, example.elements);
    ASSERT_EQ(values.size(), example.expected.size()) << example.program;
    for (std::size_t at = 0; at < values.size(); ++at) {
      EXPECT_PRED2(is_close, values[at], example.expected[at]) << example.program << ", element " << at;
    }
  }
}

TEST(Values, EveryPrimitiveFoldsNumbersAsItComputesTensors) {
  for (const OpInfo& op : kOps) {
    if (op.kind != OpKind::pointwise || op.operands > 2 || op.name == "promote" || op.name == "cast")
      continue;
    const std::string name(op.name == "equal" ? "eq" : op.name);
    const bool takes_integers =
        op.name == "floor_divide" || op.name == "remainder" || op.name.starts_with("bitwise");
    const std::string rest = op.operands == 1 ? ")" : takes_integers ? ", 3)" : ", 1.7)";
    const Numbers both =
        takes_integers ? computed("double(" + name + "(-22" + rest + "), " + name + "(int64_" + rest, {-22})
                       : computed("double(" + name + "(0.6" + rest + "), " + name + "(f64_" + rest, {0.6});
    EXPECT_PRED2(is_close, both[0], both[1]) << name;
  }
}

}  // namespace
}  // namespace fusemm::ir::harness
