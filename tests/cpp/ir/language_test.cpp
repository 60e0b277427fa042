// Result types and shapes, the primitives that programs become, and what is refused.
#include <gmock/gmock.h>

#include "ir/harness.hpp"

namespace fusemm::ir::harness {
namespace {

struct Rule {
  const char* program;
  const char* expected;
};

constexpr Rule kSignatures[] = {
    // Promotion
    {"f16_3 + bf16_3, f16_3 + f32_3, f32_3 + f64_3", "f32[3] f32[3] f64[3]"},
    {"int64_3 + f16_3, uint8_3 + int8_3, bool_3 + int16_3", "f16[3] int16[3] int16[3]"},
    {"f16_3 + f64_, int8_3 + int64_, int32_3 + f64_, bool_3 + int8_", "f16[3] int8[3] f64[3] int8[3]"},
    {"f16_ + f64_, f16_ * 2.5, int8_ + 1", "f64[] f16[] int8[]"},
    {"bf16_3 * 0.5, int32_3 * 0.5, bool_3 + 1, bool_3 + True", "bf16[3] f32[3] int64[3] bool[3]"},
    {"alpha * bf16_3, alpha * int8_3, exp(alpha / beta) * f16_3, alpha * f64_3",
     "bf16[3] f32[3] f16[3] f64[3]"},
    {"alpha, 2, 2.5, True, alpha > 0", "f32[] int64[] f32[] bool[] bool[]"},
    {"int32_3 / 2, int32_3 / int64_3, 1 / int8_3, exp(int64_3), int64_3 / f16_",
     "f32[3] f32[3] f32[3] f32[3] f16[3]"},
    {"int8_3 ** 2, floor(int8_3), relu(int8_3), int8_3 ** 0.5", "int8[3] int8[3] int8[3] f32[3]"},
    {"hardtanh(int8_3, -1.5, 1.5), clamp(int8_3, 0.5), square(bool_3)", "int8[3] f32[3] int64[3]"},
    {"e4m3_3 * 2, e4m3_3 * bf16_3, e4m3_3 + e5m2_3", "e4m3[3] bf16[3] f16[3]"},
    {"where(bool_3, 1.0, 0), where(bool_3, 1, 0), where(bool_2x1, f16_3, -inf)", "f32[3] int64[3] f16[2, 3]"},
    {"masked_fill(int8_3, bool_3, 2.5), masked_fill(f16_3, bool_3, f32_)", "int8[3] f16[3]"},
    {"int32_3 < 10000000000, f16_3 == 1, ~bool_3", "bool[3] bool[3] bool[3]"},
    {"gelu(f16_3), softplus(bf16_3), hardswish(f64_3), elu(f16_)", "f16[3] bf16[3] f64[3] f16[]"},
    {"dropout(bf16_2x3, 0.1, seed=int64_), dropout(f64_, 1, seed=int64_1), dropout(alpha, seed=int64_)",
     "bf16[2, 3] f64[] f32[]"},
    {"dropout(f16_3x4294967296, 0.1, seed=int64_)", "f16[3, 4294967296]"},
    // Indexing
    {"f32_6x8x3[int32_4x1, :, int64_5], f32_6x8[:, int64_2] , int32_3 // 2 << 1",
     "f32[4, 5, 8] f32[6, 2] int32[3]"},
    // Products
    {"f16_2x3 @ f16_3x4, int8_2x3 @ int8_3x4, e4m3_2x3 @ e5m2_3x4", "f16[2, 4] int32[2, 4] f32[2, 4]"},
    {"f32_3 @ f32_3, f32_2x3 @ f32_3, f32_3 @ f32_3x4, f32_3 @ f32_5x3x4", "f32[] f32[2] f32[4] f32[5, 4]"},
    {"f32_6x1x2x3 @ f32_5x3x4, f32_2x0 @ f32_0x4, f32_0x3 @ f32_3x4", "f32[6, 5, 2, 4] f32[2, 4] f32[0, 4]"},
    {"linear(f16_5x2x3, f16_4x3, f16_4), linear(f16_2x3, f16_3)", "f16[5, 2, 4] f16[2]"},
    {"addmm(f16_4, f16_2x3, f16_3x4, alpha=a, beta=b)", "f16[2, 4]"},
    {"einsum('bsd,hkd->bhsk', f16_3x5x8, f16_4x6x8), einsum('ii', int8_3x3), einsum('ij,jk', int8_2x3, "
     "int8_3x4)",
     "f16[3, 4, 5, 6] int64[] int32[2, 4]"},
    {"tensordot(f32_2x3x4, f32_3x4x5), tensordot(f32_2x3, f32_2x5, [0], [0]), kron(f32_2x3, f32_5)",
     "f32[2, 5] f32[3, 5] f32[2, 15]"},
    // Formulas
    {"atan(int8_3), atan2(bf16_3, 2), sinh(f16_3), lerp(f16_3, f16_2x1, w), xlogy(f16_3, f64_)",
     "f32[3] bf16[3] f16[3] f16[2, 3] f16[3]"},
    {"bf16_3 * (asin(s) + hypot(s, 2) + xlogy(2, s) + logaddexp(1, 2) + cosh(1))", "bf16[3]"},
    {"prod(int8_2x3, 1), prod(f16_0), norm(bf16_2x3, 3, 0), cdist(f16_5x30x4, f16_40x4)",
     "int64[2] f16[] bf16[3] f16[5, 30, 40]"},
    {"mse_loss(f16_2x3, f32_3), kl_div(f16_2x3, f16_2x3, reduction='none')", "f32[] f16[2, 3]"},
    // Reductions
    {"x = f16_2x3x4; sum(x), x.mean((0, -1)), amax(x, axis=1, keepdims=True)", "f16[] f16[3] f16[2, 1, 4]"},
    {"sum(int8_3), sum(bool_3), amax(bool_3), mean(int8_3), argmin(bool_3)",
     "int64[] int64[] bool[] f32[] int64[]"},
    {"sum(f16_3, dtype=f32), sum(int8_3, dtype=int32), softmax(f16_3, 0, f32)", "f32[] int32[] f32[3]"},
    {"sum(f32_), sum(f32_, -1, True), argmax(f32_), softmax(f32_, 0)", "f32[] f32[] int64[] f32[]"},
    {"amax(f32_0x3, 1), softmax(f32_2x0, 1), sum(f32_0x3, 0)", "f32[0] f32[2, 0] f32[3]"},
    {"max(f16_2x3, 1)", "f16[2] int64[2]"},
    {"max(f16_2x3), min(f16_2x3, f16_3), any(f16_2x3, 0)", "f16[] f16[2, 3] bool[3]"},
    {"layer_norm(f16_2x3, [3], f32_3, f32_3), rms_norm(f16_2x3, 3), std(f16_2x3, 0)",
     "f16[2, 3] f16[2, 3] f16[3]"},
    // Layout
    {"x = f32_2x3x4; x.view(-1, 4), x.flatten(1), x.unflatten(2, (2, -1))",
     "f32[6, 4] f32[2, 12] f32[2, 3, 2, 2]"},
    {"x = f32_2x3x4; x.T, x.mT, x.permute(1, 2, 0), x.movedim(-1, 0)",
     "f32[4, 3, 2] f32[2, 4, 3] f32[3, 4, 2] f32[4, 2, 3]"},
    {"x = f32_1x3x1; x.squeeze(), x.squeeze(0, 1), expand_dims(x, (0, -1))",
     "f32[3] f32[3, 1] f32[1, 1, 3, 1, 1]"},
    {"f32_3x1.expand(2, -1, 4), f32_1.expand(0), flatten(f32_)", "f32[2, 3, 4] f32[0] f32[1]"},
    {"x = f32_4x7; x[1], x[..., ::3], x[None, -2:, 5:1:-2], x[9:]",
     "f32[7] f32[4, 3] f32[1, 2, 2] f32[0, 7]"},
    {"chunk(f32_5, 4)", "f32[2] f32[2] f32[1]"},
    {"split(f32_5, 3)", "f32[3] f32[2]"},
    {"tensor_split(f32_5, 4)", "f32[2] f32[1] f32[1] f32[1]"},
    {"tensor_split(f32_5, [1, 4])", "f32[1] f32[3] f32[1]"},
    {"unbind(f32_3x2, 1)", "f32[3] f32[3]"},
    {"cat([f16_2x3, f32_2x0, f16_2x1], -1), stack((f16_2, f16_2, f16_2), 1)", "f32[2, 4] f16[2, 3]"},
    {"arange(5), arange(7, 0, -3), arange(3, 1), arange(2, dtype=f16)", "int64[5] int64[3] int64[0] f16[2]"},
    {"arange(0, 1, 0.25), arange(2.5, dtype=f64), eye(2, 3), diag(int8_2, 1)",
     "f32[4] f64[3] f32[2, 3] int8[3, 3]"},
    {"x = f32_2x3; x.repeat(2, 1, 2), x.repeat_interleave(2, 0), pad(x, [1, -2, 0, 3]), x.diagonal(2)",
     "f32[2, 2, 6] f32[4, 3] f32[5, 2] f32[1]"},
    {"x = f32_6x8; x.view(x.shape[0] // 2, x.ndim, x.size(-1)), x.to(f16_1.dtype)", "f32[3, 2, 8] f16[6, 8]"},
};

constexpr Rule kOperations[] = {
    {"x = f32_2x3; x.T.T.view(6).view(2, 3).expand(2, 3)[:, 0:].contiguous() * 1", ""},
    {"f32_2x0 @ f32_0x4", "with_zero_gradient with_zero_gradient"},
    {"sum(f32_0x3, 0, True), exp(f32_0)", "with_zero_gradient with_zero_gradient"},
    {"f32_3 ** 0, int8_3 ** 0", "with_zero_gradient"},
    {"dropout(f32_3, 0.0, training=True), dropout(f32_3, 0), dropout(f32_3, p, False)", ""},
    {"f32_3 + 0", "add"},
    {"f32_3 / 8", "mul"},
    {"f32_3 / 3", "div"},
    {"f32_3 / 2.0 ** -140", "div"},
    {"f32_3 ** 2", "mul"},
    {"f32_3 ** 3", "mul mul"},
    {"f32_3 ** 0.5, f32_3 ** -0.5, f32_3 ** -1", "sqrt rsqrt div"},
    {"f32_3 ** 2.5, f32_3 ** 9", "pow pow"},
    {"f32_3 * (1 / sqrt(2 * 32) + gelu(1.5))", "mul"},
    {"bool_3 + bool_3_b, bool_3 * bool_3_b", "maximum minimum"},
    {"(f16_2x2 @ f16_2x2).float()", "matmul promote"},
    {"(f16_2x2 @ f16_2x2).half()", "matmul cast"},
    {"(f32_2x2 @ f32_2x2).float()", "matmul"},
    {"f16_2x2.T.half(), f16_3.float().half(), f32_3.half().half()", "permute cast"},
    {"int8_3.bfloat16(), e5m2_3.half(), f32_3.double()", "promote promote promote"},
    {"f16_3.bfloat16(), f64_3.float(), int64_3.int(), int8_3.to(uint8)", "cast cast cast cast"},
    {"(int8_3 + 1).to(int8)", "add cast"},
    {"(int8_3 + 1) * 3 - int8_3", "add mul sub"},
    {"(int8_3 + 1).float()", "add cast cast"},
    {"f16_3 * 3 < 2, f16_3 * 5 == f16_3 + 1", "mul less mul add equal"},
    {"f16_3 * 3 == f16_3", "mul cast equal"},
    {"isinf(f16_3 * 3)", "mul abs cast equal"},
    {"isinf(f16_3), isinf(float(f16_3 * 3))", "abs equal mul promote abs equal"},
    {"h = f16_3 * 3; h, h < 2", "mul cast less"},
    {"h = f16_3 * 3; h, leaky_relu(h)", "mul less mul where"},
    {"cat([f16_3, f16_3 + 1]).half()", "add concat cast"},
    {"f32_3.bool()", "not_equal"},
    {"addmm(f32_2x2_c, f32_2x2, f32_2x2, beta=0)", "matmul with_zero_gradient"},
    {"einsum('mk,nk->mn', f32_2x3, f32_4x3), einsum('nk,mk->mn', f32_4x3, f32_2x3)", "permute matmul"},
    {"einsum('ij,ij->ij', f32_2x3, f32_2x3_b), einsum('ij->ij', f32_2x3)", "mul"},
    {"silu(f32_3), relu(f32_3)", "sigmoid mul maximum"},
    {"gelu(f32_3)", "mul erfc mul mul"},
    {"gelu(f32_3, approximate='tanh')", "mul mul add mul sigmoid mul"},
    {"softmax(f32_3, 0)", "amax reshape expand sub exp sumexp div expand mul"},
};

constexpr Rule kRefusals[] = {
    {"f32_8x17 @ f32_19x8", "InvalidArgument.*\\[8, 17\\] and \\[19, 8\\].*inner sizes, 17 and 19"},
    {"f32_2x1x1 @ f32_3x1x1", "InvalidArgument.*batch sizes"},
    {"f32_ @ f32_3", "InvalidArgument.*needs an axis"},
    {"f16_2x2 @ f32_2x2", "InvalidArgument.*f16 and f32"},
    {"int32_2x2 @ int32_2x2", "Unsupported.*int32"},
    {"addmm(f32_3x2x2, f32_2x2, f32_2x2)", "InvalidArgument.*\\[3, 2, 2\\].*\\[2, 2\\]"},
    {"f32_2x3 + f32_2", "InvalidArgument.*add: shapes \\[2, 3\\] and \\[2\\] do not broadcast"},
    {"f32_2x3.view(4, -1)", "InvalidArgument.*\\[2, 3\\] to \\[4, -1\\].*multiply to 6"},
    {"f32_2x3.view(-1, -1)", "InvalidArgument.*at most one"},
    {"f32_0.view(0, -1)", "InvalidArgument.*cannot reshape"},
    {"f32_2x3.unflatten(1, (2, 2))", "InvalidArgument.*multiply to 3"},
    {"f32_2x3.flatten(1, 0)", "InvalidArgument.*must not come after"},
    {"f32_2x3.sum(2)", "InvalidArgument.*axis 2.*\\[2, 3\\].*from -2 to 1"},
    {"f32_2x3.sum((1, -1))", "InvalidArgument.*axis 1 twice"},
    {"f32_2x3.sum(())", "Unsupported.*empty list of axes"},
    {"f32_2x0.amax(1)", "InvalidArgument.*amax.*\\[2, 0\\] is empty"},
    {"f32_0.argmin()", "InvalidArgument.*argmin.*empty"},
    {"f32_2x3.permute(0)", "InvalidArgument.*each axis"},
    {"transpose(f32_2x3x4)", "InvalidArgument.*two axes"},
    {"f32_2x3.expand(2, 6)", "InvalidArgument.*\\[2, 3\\] to \\[2, 6\\]"},
    {"f32_3.expand(-1, 3)", "InvalidArgument.*cannot expand"},
    {"f32_1.expand(2 ** 40, 2 ** 40)", "InvalidArgument.*63 bits"},
    {"f32_1x1x1x1x1x1x1x1[None]", "InvalidArgument.*rank 9.*limit of 8"},
    {"f32_3[3]", "InvalidArgument.*index 3.*size of 3"},
    {"f32_3[0, 0]", "InvalidArgument.*2 indices.*\\[3\\]"},
    {"f32_3[::0]", "InvalidArgument.*step"},
    {"f32_3[bool_3]", "Unsupported.*bool"},
    {"f32_3[f32_2]", "InvalidArgument.*int32 or int64"},
    {"split(f32_5, [2, 2])", "InvalidArgument.*add up to 5"},
    {"glu(f32_5)", "InvalidArgument.*add up to 5"},
    {"unbind(f32_1000000000)", "InvalidArgument.*1000000000 pieces"},
    {"chunk(f32_5, 0)", "InvalidArgument.*at least 1"},
    {"cat([f32_2x3, f32_3x3], 1)", "InvalidArgument.*\\[2, 3\\] and \\[3, 3\\]"},
    {"stack([f32_2, f32_3])", "InvalidArgument.*\\[2\\] and \\[3\\]"},
    {"layer_norm(f32_2x3, [2])", "InvalidArgument.*last sizes"},
    {"where(f32_3, 1, 0)", "InvalidArgument.*must be bool"},
    {"bool_3 - bool_3", "InvalidArgument.*bools"},
    {"f32_3 & 1", "takes integers"},
    {"hardtanh(bool_3)", "InvalidArgument.*bools"},
    {"with_gradient(f32_3, f32_2)", "InvalidArgument.*one type and shape"},
    {"clamp(f32_3, 0, bounds='half')", "InvalidArgument.*'half'.*closed, open"},
    {"2 ** 64", "InvalidArgument.*overflows"},
    {"int32_3 ** int32_3", "Unsupported.*constant exponent"},
    {"int32_3 // 0", "InvalidArgument.*0"},
    {"promote(f32_3, int32)", "InvalidArgument.*use cast"},
    {"einsum('ij,jk', f32_2x3, f32_4x5)", "InvalidArgument.*axis 0 of shape \\[4, 5\\].*size of 3"},
    {"einsum('ij,jk', f32_2x3, f16_3x5)", "InvalidArgument.*f32 and f16"},
    {"x = f32_1x1x1x1x1; tensordot(x, x, 0)", "InvalidArgument.*limit of 8"},
    {"norm(f32_3, p)", "InvalidArgument.*'p' must be a constant number"},
    {"arange(0, inf, 0.5)", "InvalidArgument.*must be finite"},
    {"f32_3.repeat(2 ** 62)", "InvalidArgument.*63 bits"},
    {"pad(f32_3, [2 ** 62, 2 ** 62])", "InvalidArgument.*63 bits"},
    {"diag(f32_3, -2 ** 62)", "InvalidArgument.*63 bits"},
    {"f32_3.cumsum(0)", "Unsupported.*cumsum"},
    {"sum(f32_3, initial=1)", "Unsupported.*sum does not take 'initial'"},
    {"relu(f32_3, inplace=True)", "Unsupported.*inplace"},
    {"div(f32_3, 2, rounding_mode='floor')", "Unsupported.*takes integers"},
    {"dropout(f32_3, 0.5)", "InvalidArgument.*needs seed="},
    {"dropout(f32_3, 0.5, seed=7)", "InvalidArgument.*constant seed"},
    {"dropout(f32_3, 0.5, seed=int32_)", "InvalidArgument.*int64 tensor of one element"},
    {"dropout(f32_3, 0.5, seed=int64_2)", "InvalidArgument.*int64 tensor of one element"},
    {"dropout(f32_3, 1.5, seed=int64_)", "InvalidArgument.*from 0 to 1"},
    {"dropout(int8_3, 0.5, seed=int64_)", "InvalidArgument.*floating type"},
    {"dropout(f32_3, p)", "Unsupported.*constant p"},
    {"sum(f32_3, 0, axis=0)", "InvalidArgument.*'dim' twice"},
    {"sum(f32_3, 0.5)", "InvalidArgument.*'dim' must be an integer.*not a float"},
    {"softmax(f32_3)", "InvalidArgument.*needs 'dim'"},
    {"exp(f32_3, 1)", "InvalidArgument.*at most 1"},
    {"gelu(f32_3, approximate='fast')", "InvalidArgument.*'fast'.*none, tanh"},
    {"f32_3.view(n)", "InvalidArgument.*not a run-time scalar"},
};

TEST(Language, GivesPyTorchsTypesAndShapes) {
  for (const Rule& rule : kSignatures)
    EXPECT_EQ(signature(build(rule.program)), rule.expected) << rule.program;
}

TEST(Language, BuildsTheCheapestExactPrimitives) {
  for (const Rule& rule : kOperations)
    EXPECT_EQ(operations(build(rule.program)), rule.expected) << rule.program;
}

TEST(Language, RefusesWithTheValuesAndTheRule) {
  for (const Rule& rule : kRefusals)
    EXPECT_THAT(refusal(rule.program), testing::ContainsRegex(rule.expected)) << rule.program;
}

}  // namespace
}  // namespace fusemm::ir::harness
