// The primitives of the language.
#pragma once

#include <cstdint>
#include <string_view>

namespace fusemm::ir {

enum class OpKind : std::uint8_t {
  source,
  product,
  layout,
  indexing,
  pointwise,
  reduction,
  selection,
  quantization,
  annotation
};

// name, kind, operands. NaN passes through every one that gives a floating-point value.
#define FUSEMM_OPS(OP)                                                                                     \
  OP(input, source, 0)  /* a tensor argument */                                                            \
  OP(scalar, source, 0) /* a run-time scalar argument */                                                   \
  OP(constant, source, 0)                                                                                  \
  OP(arange, source, 0)                                                                                    \
  OP(matmul, product, 2)                                                                                   \
  OP(grouped_mm, product, 3)                                                                               \
  OP(reshape, layout, 1)                                                                                   \
  OP(permute, layout, 1)                                                                                   \
  OP(expand, layout, 1)                                                                                    \
  OP(slice, layout, 1)                                                                                     \
  OP(concat, layout, 2)                                                                                    \
  OP(gather_along, indexing, 2)  /* x, index */                                                            \
  OP(sum_along, indexing, 2)     /* values, index: the sum of those that go to each place */               \
  OP(scatter_along, indexing, 3) /* x, index, values: of repeated indices, the last wins */                \
  OP(promote, pointwise, 1)      /* to another type's registers, with no rounding to that type */          \
  OP(cast, pointwise, 1)         /* converts as a store to the type would */                               \
  OP(neg, pointwise, 1)                                                                                    \
  OP(abs, pointwise, 1)                                                                                    \
  OP(sqrt, pointwise, 1)                                                                                   \
  OP(rsqrt, pointwise, 1)                                                                                  \
  OP(floor, pointwise, 1)                                                                                  \
  OP(round, pointwise, 1) /* ties to even */                                                               \
  OP(exp, pointwise, 1)                                                                                    \
  OP(expm1, pointwise, 1)                                                                                  \
  OP(log, pointwise, 1)                                                                                    \
  OP(log10, pointwise, 1)                                                                                  \
  OP(log1p, pointwise, 1)                                                                                  \
  OP(tanh, pointwise, 1)                                                                                   \
  OP(sigmoid, pointwise, 1)                                                                                \
  OP(erf, pointwise, 1)                                                                                    \
  OP(erfc, pointwise, 1)                                                                                   \
  OP(sin, pointwise, 1)                                                                                    \
  OP(cos, pointwise, 1)                                                                                    \
  OP(add, pointwise, 2)                                                                                    \
  OP(sub, pointwise, 2)                                                                                    \
  OP(mul, pointwise, 2)                                                                                    \
  OP(div, pointwise, 2)                                                                                    \
  OP(pow, pointwise, 2)                                                                                    \
  OP(floor_divide, pointwise, 2) /* these seven take only integers; dividing by 0 gives 0 */               \
  OP(remainder, pointwise, 2)                                                                              \
  OP(bitwise_and, pointwise, 2)                                                                            \
  OP(bitwise_or, pointwise, 2)                                                                             \
  OP(bitwise_xor, pointwise, 2)                                                                            \
  OP(bitwise_left_shift, pointwise, 2) /* a count outside the type's bits shifts them all out */           \
  OP(bitwise_right_shift, pointwise, 2)                                                                    \
  OP(maximum, pointwise, 2) /* on bools: or */                                                             \
  OP(minimum, pointwise, 2) /* on bools: and */                                                            \
  OP(less, pointwise, 2)                                                                                   \
  OP(less_equal, pointwise, 2)                                                                             \
  OP(equal, pointwise, 2)                                                                                  \
  OP(not_equal, pointwise, 2)                                                                              \
  OP(where, pointwise, 3)                                                                                  \
  OP(sum, reduction, 1)                                                                                    \
  OP(mean, reduction, 1)                                                                                   \
  OP(amax, reduction, 1)                                                                                   \
  OP(amin, reduction, 1)                                                                                   \
  OP(argmax, reduction, 1) /* the first NaN, or else the first largest */                                  \
  OP(argmin, reduction, 1)                                                                                 \
  OP(logsumexp, reduction, 1)                                                                              \
  OP(sumexp, reduction, 1)          /* sum(exp(x - amax(x))) in one pass: the denominator of softmax */    \
  OP(topk_positions, selection, 1)  /* of the best few along the last axis, best first */                  \
  OP(quantize, quantization, 1)     /* see ir/quantizing.hpp */                                            \
  OP(dequantize, quantization, 1)   /* of an input: its values as f32, even if it is quantized */          \
  OP(scaled_codes, quantization, 2) /* lowering's own: fp8 codes and their scales, for a main loop */      \
  OP(update, annotation, 2)         /* operand 0, as a result that overwrites the argument in operand 1 */ \
  OP(with_gradient, annotation, 2)  /* operand 0, differentiated as operand 1 */                           \
  OP(with_zero_gradient, annotation, 2) /* operand 0; operand 1, of any shape, gets a gradient of 0 */

enum class Op : std::uint8_t {
#define FUSEMM_OP_NAME(name, kind, operands) name,
  FUSEMM_OPS(FUSEMM_OP_NAME)
#undef FUSEMM_OP_NAME
};

struct OpInfo {
  std::string_view name;
  OpKind kind;
  int operands;
};

inline constexpr OpInfo kOps[] = {
#define FUSEMM_OP_INFO(name, kind, operands) {#name, OpKind::kind, operands},
    FUSEMM_OPS(FUSEMM_OP_INFO)
#undef FUSEMM_OP_INFO
};

constexpr const OpInfo& info(Op op) { return kOps[static_cast<int>(op)]; }
constexpr bool needs_integers(Op op) { return op >= Op::floor_divide && op <= Op::bitwise_right_shift; }
constexpr bool is_comparison(Op op) { return op >= Op::less && op <= Op::not_equal; }
constexpr bool is_conversion(Op op) { return op == Op::promote || op == Op::cast; }
constexpr bool is_arg_reduction(Op op) { return op == Op::argmax || op == Op::argmin; }

}  // namespace fusemm::ir
