#include "gpu/plan/work.hpp"

#include <utility>

#include "gpu/plan/main_loop.hpp"
#include "gpu/plan/program_analysis.hpp"
#include "gpu/plan/tensors.hpp"
#include "lower/digits.hpp"
#include "lower/stored_values.hpp"

namespace fusemm::gpu {
namespace {

/// A row's quantization scale arrives as an `amax` of a value that is already the same all along the row. The
/// tile spans the row, so a plain store does the same, and needs no fold kernel.
void store_row_values(lower::Step& step) {
  if (!reduces_in_program(step)) return;
  const std::vector<bool> is_row_value = row_values_of(step);
  std::erase_if(step.reductions, [&](const lower::Reduction& reduction) {
    if (reduction.op != ir::Op::amax || reduction.over_rows || !is_row_value[reduction.value] ||
        distinct(reduction.target.map.batch) != step.batches)
      return false;
    step.stores.push_back({reduction.value, reduction.target});
    return true;
  });
}

}  // namespace

Work work_of(lower::Step step) {
  Work work{std::move(step)};
  store_row_values(work.step);
  for (lower::Store& store : work.step.stores) store.target.map = with_unit_digits(store.target.map);
  if (!work.step.product) return work;
  for (auto& [k, left, right, scale] : work.step.product->segments) {
    require(are_alike(right.panels.front(), right.panels.back()), "its two panels are laid out differently");
    for (lower::Operand* operand : {&left, &right}) {
      for (lower::Access& panel : operand->panels) {
        panel.map = with_unit_digits(panel.map);
        // Two quantized operands are both fp8, and the tensor cores read their codes directly.
        if (left.decoding && right.decoding) panel.dtype = lower::dtype_of_codes(operand->decoding->type);
      }
    }
  }
  work.accumulator = register_type(work.dtype());
  const lower::Access& left = work.first().left.panels.front();
  work.has_rounded_terms = left.buffer.kind == lower::Buffer::Kind::temporary && left.dtype == DType::bf16;
  return work;
}

bool transposes_bytes(const Work& work) {
  const lower::Step& step = work.step;
  const auto stores_across = [](const lower::Store& store) {
    return is_transposed(store.target.map) && bytes_of(store.target.dtype) == 1 && !store.target.lookup;
  };
  const auto loads_along = [](const lower::Access& load) {
    return is_contiguous(load.map.column) && !is_broadcast(load.map.row);
  };
  return !work.is_pack && !reduces_in_program(step) && !selects(step) &&
         std::ranges::any_of(step.stores, stores_across) && std::ranges::any_of(step.loads, loads_along);
}

}  // namespace fusemm::gpu
