// All the routines, for an instruction set. `Isa` is a type in an anonymous namespace with:
//
//   kVectorBytes, kRegisters   the size and number of its vector registers
//   Batch<T>                   xsimd's type for such a register, or void to use the C library's functions
//   repeat_group(from)         if vectors are wider than a group: one that holds copies of the group
//   kConvertsF16               whether it has widen_f16, widen_bf16 and narrow_f16, each for one register
//   kUnrolls                   whether the main micro-kernel is unrolled
//
// It may also have these, where the compiler's own code for them is slow:
//
//   look_up(table, indices)    in each lane, the lane of `table` that its index's lowest bits name
//   multiply_add(a, b, sum)    a * b + sum, in sum's register
//   add_short_pairs(a, b, sum) in each 32-bit lane, sum plus the products of two pairs of int16
//   widen_i8(from)             a register of int16
//   sign_extend_bytes(from)    a register of int32
//   fill_upper_halves(words)   with ones
//   quarter_of(run, quarter)   see code_values.hpp
#pragma once

#include "cpu/simd/coded_dot.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/decode.hpp"
#include "cpu/simd/dot.hpp"
#include "cpu/simd/fold.hpp"
#include "cpu/simd/outer.hpp"
#include "cpu/simd/pointwise.hpp"
#include "cpu/simd/transpose.hpp"

namespace fusemm::cpu::simd {

template <class Isa, template <class, class> class Loops>
auto find_for_type(ir::Op op, DType type) {
  switch (type) {
    case DType::f32: return Loops<Isa, float>::find(op);
    case DType::f64: return Loops<Isa, double>::find(op);
    case DType::i64: return Loops<Isa, std::int64_t>::find(op);
    default: return Loops<Isa, std::int32_t>::find(op);
  }
}

/// Of xsimd's functions that we use, only these two choose a lane's method by the other lanes.
template <class Isa>
Pointwise find_lanewise(ir::Op op, DType type) {
  using Loops = PointwiseLoops<Isa, float>;
  if (type == DType::f32 && op == ir::Op::sin) return Loops::template one_by_one<ir::Op::sin>;
  if (type == DType::f32 && op == ir::Op::cos) return Loops::template one_by_one<ir::Op::cos>;
  return find_for_type<Isa, PointwiseLoops>(op, type);
}

/// A level may have instructions of its own for int8 and for bf16.
template <class Isa>
constexpr Routines routines_for(
    const MicroKernel& int8 = OuterKernel<Isa, ShortPairs<Isa>>::describe("int16"),
    const MicroKernel& bf16 = {}) {
  using F32 = Floats<Isa, float>;
  using F64 = Floats<Isa, double>;
  return {.micro_kernels = {bf16, OuterKernel<Isa, F32>::describe("outer"), DotKernel<Isa, F32>::describe(),
                            DotKernel<Isa, F32, typename Conversions<Isa>::F16>::describe(DType::f16),
                            DotKernel<Isa, F32, typename Conversions<Isa>::Bf16>::describe(DType::bf16),
                            GroupedKernel<Isa, float>::describe(), OuterKernel<Isa, F64>::describe("outer"),
                            DotKernel<Isa, F64>::describe(), GroupedKernel<Isa, double>::describe(), int8,
                            DotKernel<Isa, ShortPairs<Isa>, std::int8_t>::describe(DType::i8)},
          .pointwise = find_for_type<Isa, PointwiseLoops>,
          .lanewise = find_lanewise<Isa>,
          .chain = PointwiseLoops<Isa, float>::find_chain,
          .convert = Conversions<Isa>::find,
          .transpose4 = Transposer<Isa, float>::transpose,
          .transpose8 = Transposer<Isa, double>::transpose,
          .interleave1 = interleave<Isa, std::uint8_t>,
          .interleave2 = interleave<Isa, std::uint16_t>,
          .folders = find_for_type<Isa, FoldLoops>,
          .coded_kernels = find_coded_kernels<Isa>,
          .f32_decoder = find_decoder<Isa, float>};
}

}  // namespace fusemm::cpu::simd
