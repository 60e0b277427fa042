// All the routines, for an instruction set. `Isa` is a type in an anonymous namespace with:
//
//   kVectorBytes, kRegisters   the size and number of its vector registers
//   Batch<T>                   xsimd's type for such a register, or void to use the C library's functions
//   repeat_group(from)         if vectors are wider than a group: one that holds copies of the group
//   kConvertsF16               whether it has widen_f16, widen_bf16 and narrow_f16, each for one register
//   look_up(table, indices)    optional: in each lane, the one of 16 floats that its lowest four bits name
//   multiply_add(a, b, sum)    optional: a * b + sum, in sum's register. The main micro-kernel is then
//   unrolled.
#pragma once

#include "cpu/simd/codes.hpp"
#include "cpu/simd/convert.hpp"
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

template <class Isa, class T>
constexpr Multipliers multipliers_for() {
  return {.outer = OuterKernel<Isa, T>::template multiply<>,
          .dot = DotKernel<Isa, T>::multiply,
          .grouped = GroupedKernel<Isa, T>::multiply,
          .lanes = Vectors<Isa, T>::kLanes,
          .panel_width = OuterKernel<Isa, T>::kWidth};
}

template <class Isa>
constexpr Routines routines_for() {
  return {.f32 = multipliers_for<Isa, float>(),
          .f64 = multipliers_for<Isa, double>(),
          .dot_f16 = DotKernel<Isa, float, typename Conversions<Isa>::F16>::multiply,
          .dot_bf16 = DotKernel<Isa, float, typename Conversions<Isa>::Bf16>::multiply,
          .pointwise = find_for_type<Isa, PointwiseLoops>,
          .lanewise = find_lanewise<Isa>,
          .chain = PointwiseLoops<Isa, float>::find_chain,
          .convert = Conversions<Isa>::find,
          .transpose4 = Transposer<Isa, float>::transpose,
          .transpose8 = Transposer<Isa, double>::transpose,
          .folders = find_for_type<Isa, FoldLoops>,
          .codes = CodeLoops<Isa>::find,
          .add_integers = Conversions<Isa>::add_integers};
}

}  // namespace fusemm::cpu::simd
