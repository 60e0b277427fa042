// The text form: reading, writing and limits. Every `build` also checks the round trip.
#include <gmock/gmock.h>

#include <bit>
#include <limits>
#include <random>

#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/graph.hpp"
#include "ir/harness.hpp"
#include "ir/parse.hpp"

namespace fusemm::ir::harness {
namespace {

using testing::HasSubstr;
using Names = std::vector<std::string>;

struct Pair {
  const char* first;
  const char* second;
};

constexpr Pair kEquivalents[] = {
    {"a + b * c", "add(a, mul(b, c))"},
    {"a - b - c", "(a - b) - c"},
    {"-a ** b ** -c", "neg(pow(a, pow(b, neg(c))))"},
    {"(a < b) & (b < c) | ~(a == c)", "or(and(lt(a, b), lt(b, c)), invert(eq(a, c)))"},
    {"a + 1 >= b", "ge(a + 1, b)"},
    {"2 * f32_2x2 @ f32_2x2.T", "matmul(2 * f32_2x2, transpose(f32_2x2, 0, 1))"},
    {"a * (-7 // 2) * (-7 % 2 + 2) * 2 ** -2", "a * -4 * 3 * 0.25"},
    {"a * 1_000 * .5 * 3. * 1E+2", "a * 1000 * 0.5 * 3.0 * 100.0"},
    {"f32_2x3.sum(dim=1, keepdim=True,)", "sum(f32_2x3, [-1], True)"},
    {"f32_3.to(float16), f32_3.astype(\"bfloat16\")", "f32_3.half(), cast(f32_3, bf16)"},
    {"f32_4x6[-1, ..., 1::2]", "slice(select(f32_4x6, 0, 3), 0, 1, None, 2)"},
    {"a, b = chunk(f32_4, 2); a, b = b, a; a - b", "f32_4[2:] - f32_4[:2]"},
    {"(m, n) = f32_2x3.shape; f32_2x3.view(n, m)", "f32_2x3.view(f32_2x3.shape[::-1])"},
    {"x = a + 1; x = x * x", "return square(a + 1)"},
    {"x, y = a, b", "return a, b"},
    {"sin = sin(a); sin * cos", "sin(a) * cos"},
    {"a; b\nx = a * b; spare = b + 1\nreturn x", "a * b"},
    {"x = a * b\n-x", "-(a * b)"},
    {"a; b; -a * b", "-a * b"},
    {"x = a * b\n    relu(x)", "relu(a * b)"},
    {"  x = a * b\n  spare = b\n  (x + a) * b", "(a * b + a) * b"},
    {"x = (a * b\n    + c)", "a * b + c"},
    {"`a` + `\\x62`", "a + b"},
    {"\xEF\xBB\xBF# caf\xC3\xA9\r\n\tx = (a +  # on\r\n b);;\r\n\r\nreturn x,;\n", "a + b"},
};

constexpr Pair kSyntaxErrors[] = {
    {" # nothing\n", "line 2, column 1: the program is empty"},
    {"x = a +", "line 1, column 8: expected a value, but found the end of the statement"},
    {"x = a\r\ny = (x * 2\r\n", "line 3, column 1: expected ')'"},
    {"\xEF\xBB\xBF"
     "a b",
     "line 1, column 3: expected an operator or the end of the statement, but found 'b'"},
    {"`\xC3\xA9` + \xC3\xA9", "line 1, column 7: unexpected character '\\xc3'"},
    {"a $ b", "column 3: unexpected character '$'"},
    {"2x", "'2x' is not a number"},
    {"a + 9223372036854775808", "is not a number that int64 or f64 holds"},
    {"gelu(a, approximate='tanh)", "column 21: this quote is not closed"},
    {"`a\\x6`", "column 3: the only escape"},
    {"a < b < c", "column 7: comparisons do not chain"},
    {"sum(axis=0, a)", "column 13: a positional argument"},
    {"a.relu", "unknown attribute 'relu'"},
    {"f16 = a", "'f16' is a reserved word"},
    {"return a; b = a", "column 11: nothing may follow"},
    {"return a\n  + b", "line 2, column 3: nothing may follow"},
    {"x = a * b\n    + c\nreturn x", "line 2, column 5: this statement has no effect"},
    {"x = a * b\n- c\ny = x", "line 2, column 1: this statement has no effect"},
    {"x = a; x.relu(); return x", "column 8: this statement has no effect"},
    {"x = a; x == b; x", "column 8: this statement has no effect"},
    {"x = a; x; return x", "column 8: this statement has no effect"},
    {"x = a\n  b\nreturn x", "line 2, column 3: this statement has no effect"},
    {"a; a; return a", "column 4: this statement has no effect"},
    {"a * b\n  + c", "line 1, column 1: this statement has no effect"},
    {"a,\nb", "line 1, column 1: this statement has no effect"},
    {"1; a", "column 1: this statement has no effect"},
    {"x = a * b\n    + c", "line 2, column 5: this statement does not continue"},
    {"x = a; x = x * b\n+ x", "line 2, column 1: this statement does not continue"},
    {"x = a * b\n- c", "line 2, column 1: this statement does not continue"},
    {"x = a; x = x * b\n\t- x", "line 2, column 2: this statement does not continue"},
    {"a\n- b", "line 2, column 1: this statement does not continue"},
    {"x = relu\n  (a * b)", "line 2, column 3: this statement does not continue"},
    {"x = f32_2\n  [0]", "line 2, column 3: this statement does not continue"},
    {"x = a,\n    b", "line 2, column 5: this statement does not continue"},
    {"sum(f32_2x3, dim=0, dim=1)", "InvalidArgument: line 1, column 1"},
    {"return", "expected a value"},
    {"a[]", "expected a value"},
    {"a\n\nx = cumsum(a)", "Unsupported: line 3, column 5: 'cumsum'"},
    {"a\nx = f32_2 + f32_3", "InvalidArgument: line 2, column 11: add: shapes"},
    {"x, y = chunk(f32_3, 3)", "2 names cannot take 3 values"},
    {"x, y = f32_2", "2 names need a list, not a tensor"},
    {"return f16", "a result must be a tensor or a number, not a type"},
};

std::string times(int count, const std::string& piece) {
  std::string pieces;
  while (count-- > 0) pieces += piece;
  return pieces;
}

TEST(Text, ReadsAsPythonDoes) {
  for (const Pair& pair : kEquivalents)
    EXPECT_EQ(to_text(build(pair.first)), to_text(build(pair.second))) << pair.first;
}

TEST(Text, ErrorsGiveTheLineAndColumn) {
  for (const Pair& pair : kSyntaxErrors)
    EXPECT_THAT(refusal(pair.first), HasSubstr(pair.second)) << pair.first;
}

TEST(Text, FreeNamesAreArgumentsInOrderOfFirstUse) {
  EXPECT_EQ(ParsedProgram("F = alpha * (A @ B) + C; C = C + F; return C, amax(F, axis=0)").argument_names(),
            (Names{"alpha", "A", "B", "C"}));
}

TEST(Text, OneProgramServesManyShapesAndIntegerArguments) {
  const ParsedProgram program("x.view(heads, -1)");
  for (const std::int64_t heads : {2, 3}) {
    Builder builder;
    EXPECT_EQ(program.evaluate({builder.tensor("x", DType::f32, {6 * heads}), heads})[0].shape(),
              (Dims{heads, 6}));
  }
  EXPECT_THAT([&] { return program.evaluate({1}); },
              testing::ThrowsMessage<InvalidArgument>(HasSubstr("(x, heads), not 1")));
}

TEST(Text, RefusesInputPastTheLimits) {
  EXPECT_EQ(refusal(times(kMaxNesting, "(") + "a" + times(kMaxNesting, ")")), "");
  for (const char* opener : {"(", "[", "-", "a**", "exp(", "a[", "a+(", "a.add("}) {
    EXPECT_THAT(refusal(times(kMaxNesting + 1, opener) + "a"), HasSubstr("256 levels")) << opener;
  }
  EXPECT_EQ(refusal("a" + std::string(kMaxTextBytes - 1, ' ')), "");
  EXPECT_THAT(refusal("a" + std::string(kMaxTextBytes, ' ')), HasSubstr("1 MiB"));
  EXPECT_THAT(refusal("a" + times(5000, "+a")), HasSubstr("4096 nodes"));
  EXPECT_THAT(refusal("a" + times(400000, ".T")), HasSubstr("4096 nodes"));
  EXPECT_THAT(refusal("s = [" + times(1000, "1,") + "]" + times(1000, ";t=s")), HasSubstr("items in all"));
}

TEST(Print, LeavesOutWhatParsingPutsBack) {
  EXPECT_EQ(
      to_text(build("h = f16_2x3 @ f16_3x4 * alpha + f16_4; u = unused; return relu(h * 0.1), h.sum(0)")),
      "f16_2x3; f16_3x4; alpha; f16_4; unused\n"
      "t0 = f16_2x3 @ f16_3x4\n"
      "t1 = promote(alpha, f16)\n"
      "t2 = t0 * t1\n"
      "t3 = t2 + f16_4\n"
      "t4 = t3 * 0.1\n"
      "t5 = maximum(t4, 0.0)\n"
      "t6 = sum(t3, [0], keepdim=True)\n"
      "t7 = reshape(t6, [4])\n"
      "return t5, t7\n");
}

TEST(Print, KeepsAnyArgumentName) {
  const Names names = {"t0",  "t1",     "return", "inf",  "f16", "",
                       "a b", "`\\x41", "#;\n",   "\xFF", "0",   std::string(1, '\0')};
  Builder builder;
  Value total = 0;
  for (const std::string& name : names) total = builder.tensor(name, DType::f32, {2}) + total;
  EXPECT_NO_THROW(check(builder.finish({total})));
}

TEST(Print, KeepsConstantsBitForBit) {
  std::mt19937_64 random(1);
  Builder builder;
  const Value single = builder.tensor("s", DType::f32, {});
  const Value twice = builder.tensor("d", DType::f64, {});
  const Value whole = builder.tensor("i", DType::i64, {});
  // The shortest digits of this f32 round to its neighbour when they are read as a double first.
  Values results = {single + 7.038531e-26F, twice + std::numeric_limits<double>::denorm_min(), twice + 1e22,
                    twice - std::numeric_limits<double>::infinity(),
                    whole + std::numeric_limits<std::int64_t>::min()};
  for (int sample = 0; sample < 500; ++sample) {
    const std::uint64_t bits = random();
    results.push_back(single + std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
    results.push_back(twice + std::bit_cast<double>(bits));
    results.push_back(whole + bits);
  }
  EXPECT_NO_THROW(check(builder.finish(results)));
}

constexpr const char* kLeaves[] = {"f16_4x4", "bf16_4",   "f32_4x1",  "f64_",      "int8_4x4",
                                   "int64_4", "bool_4x4", "e4m3_4x4", "f32_0x4",   "alpha",
                                   "2",       "-0.5",     "True",     "arange(4)", "ones(4, 4)"};
constexpr const char* kForms[] = {"($ + $)",
                                  "($ - $)",
                                  "($ * $)",
                                  "($ / $)",
                                  "($ @ $)",
                                  "($ ** $)",
                                  "($ < $)",
                                  "maximum($, $)",
                                  "clamp($, $, $)",
                                  "clamp_min($, $, bounds='open')",
                                  "max($, 0)[0]",
                                  "nan_to_num($)",
                                  "($ == $)",
                                  "where($ > $, $, $)",
                                  "cat([$, $])",
                                  "stack([$, $], -1)",
                                  "gelu($)",
                                  "softplus($)",
                                  "sign($)",
                                  "half($)",
                                  "float($)",
                                  "double($)",
                                  "int($)",
                                  "bool($)",
                                  "promote($, bf16)",
                                  "T($)",
                                  "flatten($)",
                                  "flip($)",
                                  "($)[..., 1::2]",
                                  "($)[None]",
                                  "expand($, 2, 4, 4)",
                                  "sum($, -1, True)",
                                  "amax($, 0)",
                                  "argmin($)",
                                  "softmax($, -1)",
                                  "var($)",
                                  "triu($)"};

std::string random_program(std::mt19937& random, int depth) {
  if (depth == 0 || random() % 8 == 0) return kLeaves[random() % std::size(kLeaves)];
  std::string program;
  for (const char c : std::string_view(kForms[random() % std::size(kForms)])) {
    program += c == '$' ? random_program(random, depth - 1) : std::string(1, c);
  }
  return program;
}

TEST(Print, RandomProgramsObeyTheRulesAndParseBack) {
  std::mt19937 random(2);
  int built = 0;
  for (int sample = 0; sample < 2000; ++sample) {
    const std::string program = random_program(random, 1 + sample % 4);
    EXPECT_NO_THROW(built += refusal(program).empty() ? 1 : 0) << program;
  }
  EXPECT_GT(built, 1000);
}

}  // namespace
}  // namespace fusemm::ir::harness
