#include "cpu/roles.hpp"

namespace fusemm::cpu {
namespace {

const lower::Operand& side_of(const lower::Step& step, bool is_right) {
  const lower::Segment& segment = longest_segment(*step.product);
  return is_right ? segment.right : segment.left;
}

/// The `outer` kernel of f32 or f64 is the only one that takes K an element at a time. So it adds its terms
/// in order, and can read operands with any stride along K.
bool is_float_outer(const MicroKernel& kernel) { return kernel.k_step == 1; }

/// Whether packing can give the operand to the kernel in that type. Only decoded values may be rounded.
bool can_pack(const lower::Operand& operand, DType type, const MicroKernel& kernel) {
  if (type == kernel.accumulator_type) return true;
  const bool multiplies_bf16 = kernel.resident_type == DType::bf16;
  if (operand.decoding) return multiplies_bf16 && operand.decoding->dtype == DType::bf16;
  return std::ranges::all_of(operand.panels, [&](const lower::Access& panel) {
    return panel.dtype == type || (panel.dtype == DType::i8 && type == DType::i16) ||
           (multiplies_bf16 && (panel.dtype == DType::e4m3 || panel.dtype == DType::e5m2));
  });
}

bool is_plain(const lower::Operand& operand, DType type) {
  return std::ranges::all_of(operand.panels, [&](const lower::Access& panel) {
    return panel.dtype == type && !panel.lookup && panel.map.row.size() <= 1 && panel.map.column.size() <= 1;
  });
}

}  // namespace

std::vector<const MicroKernel*> micro_kernels_for(const lower::Step& step, const Machine& machine,
                                                  bool swapped, SumOrder order) {
  std::vector<const MicroKernel*> found;
  for (const MicroKernel& kernel : machine.simd.routines->micro_kernels) {
    // Integers have the same sum in any order.
    const bool keeps_order = is_float_outer(kernel) || kernel.accumulator_type == DType::i32;
    if (kernel.name != nullptr && kernel.accumulator_type == accumulator_type(*step.product) &&
        (keeps_order || order == SumOrder::any) &&
        can_pack(side_of(step, swapped), kernel.streamed_type, kernel) &&
        can_pack(side_of(step, !swapped), kernel.resident_type, kernel)) {
      found.push_back(&kernel);
    }
  }
  return found;
}

Roles::Roles(const lower::Step& step, bool swapped, const MicroKernel& micro_kernel)
    : kernel(micro_kernel),
      streamed(side_of(step, swapped)),
      resident(side_of(step, !swapped)),
      streamed_bytes(bytes_of(kernel.streamed_type)),
      resident_bytes(bytes_of(kernel.resident_type)),
      accumulator_bytes(bytes_of(kernel.accumulator_type)),
      starts_anywhere(swapped && step.product->groups) {}

bool Roles::streams_in_place() const {
  return is_plain(streamed, kernel.streamed_type) && (is_float_outer(kernel) || runs_along_k(streamed));
}

bool Roles::holds_in_place(std::int64_t lines) const {
  if (has_panels()) return lines % kernel.width == 0;
  if (!is_plain(resident, kernel.resident_type)) return false;
  return kernel.vectorization == simd::Vectorization::dot
             ? runs_along_k(resident)
             : is_float_outer(kernel) && lies_side_by_side(resident);
}

bool Roles::has_panels() const {
  return !starts_anywhere && is_float_outer(kernel) &&
         std::ranges::all_of(resident.panels, [&](const lower::Access& panel) {
           return panel.dtype == kernel.resident_type && panel_width(panel) == kernel.width;
         });
}

bool outgrows_cache(const lower::Step& step, const Machine& machine, const lower::Operand& operand) {
  const std::int64_t lines = lower::extent_of(operand.map().row);
  const std::int64_t batches = lower::is_broadcast(operand.map().batch) ? 1 : step.batches;
  const std::int64_t fitting = machine.l2_bytes / 2 / std::ssize(operand.panels) / bytes_of(operand.dtype());
  return lines > fitting / batches / longest_segment(*step.product).k;
}

}  // namespace fusemm::cpu
