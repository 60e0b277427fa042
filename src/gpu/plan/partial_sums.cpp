#include "gpu/plan/partial_sums.hpp"

#include <algorithm>

#include "gpu/plan/tensors.hpp"
#include "lower/interpret.hpp"

namespace fusemm::gpu {

bool can_leave_sums(const lower::Pipeline& pipeline, const lower::Step& step) {
  // With 17 to 64 rows and a long K, a short product that follows would spend longer adding the partial sums
  // than the fold kernel takes.
  const std::int64_t rows = step.batches * step.rows;
  if (rows > 16 && rows <= 64 && step.product && step.product->k() >= 4096) return false;
  const auto can_leave = [&](const lower::Reduction& reduction) {
    const lower::Access& target = reduction.target;
    const auto is_it = [&](const lower::Access& access) { return access.buffer == target.buffer; };
    std::ptrdiff_t writes = 0;
    for (const lower::Step& other : pipeline.steps) {
      writes += std::ranges::count_if(writes_of(other), is_it);
      const auto can_fold = [&](const lower::Access& load) {
        return !is_it(load) ||
               (other.product && !reduces_in_program(other) && !load.lookup && is_broadcast(load.map.column));
      };
      if (std::ranges::any_of(other_reads_of(other), is_it) || !std::ranges::all_of(other.loads, can_fold))
        return false;
    }
    return writes == 1 && (reduction.op == ir::Op::sum || reduction.op == ir::Op::mean) &&
           !reduction.over_rows && target.buffer.kind == lower::Buffer::Kind::temporary &&
           target.dtype == DType::f32 && lower::type_of(step.program[reduction.value]) == DType::f32 &&
           distinct(target.map.batch) == step.batches;
  };
  return !step.reductions.empty() && std::ranges::all_of(step.reductions, can_leave);
}

}  // namespace fusemm::gpu
