#include "gpu/plan/separate_split.hpp"

#include <utility>

#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {

SeparateSplit split_separately(const Work& work, int parts, Memory& memory) {
  const lower::Step& step = work.step;
  const std::int64_t pitch = padded_pitch(step.columns, work.accumulator);
  const std::int64_t batch_stride = step.rows * pitch;
  const lower::IndexMap map{.batch = {{step.batches * parts, batch_stride}},
                            .row = {{step.rows, pitch}},
                            .column = {{step.columns, 1}}};
  SeparateSplit split{work, {.step = step, .accumulator = work.accumulator, .parts = parts}};
  split.total.step.product.reset();
  split.total.leaves_sums = std::exchange(split.parts.leaves_sums, false);
  split.parts.step = {.batches = step.batches,
                      .rows = step.rows,
                      .columns = step.columns,
                      .product = step.product,
                      .condition = step.condition};
  for (int panel = 0; panel < step.product->panels(); ++panel) {
    const std::int64_t bytes = step.batches * parts * batch_stride * bytes_of(work.accumulator);
    const lower::Access partials{memory.allocate(bytes), work.accumulator, map};
    split.parts.step.program.push_back({.op = ir::Op::matmul, .dtype = work.accumulator, .slot = panel});
    split.parts.step.stores.push_back({panel, partials});
    split.total.partials.push_back(partials);
  }
  return split;
}

}  // namespace fusemm::gpu
