#include "gpu/plan/pack.hpp"

#include <utility>

#include "gpu/plan/tensors.hpp"
#include "lower/digits.hpp"

namespace fusemm::gpu {

Work pack(std::vector<lower::Access>& operand, std::int64_t rows, std::int64_t k, RaggedAxis ragged,
          Memory& memory) {
  const DType dtype = operand.front().dtype;
  // Tensor cores read 16-bit operands either way round, so those are spared a transposition.
  const bool by_columns =
      ragged == RaggedAxis::columns
          ? bytes_of(dtype) > 1
          : ragged == RaggedAxis::none && is_transposed(operand.front().map) && bytes_of(dtype) == 2;
  const std::int64_t pitch = padded_pitch(by_columns ? rows : k, dtype);
  lower::IndexMap packed{.batch = operand.front().map.batch,
                         .row = {{rows, by_columns ? 1 : pitch}},
                         .column = {{k, by_columns ? pitch : 1}}};
  std::int64_t elements = (by_columns ? k : rows) * pitch;
  const bool is_gathered = operand.front().lookup.has_value();
  // Gathered batches may differ whatever their strides.
  if (is_gathered) packed.batch = lower::normalized({{lower::extent_of(packed.batch), 1}});
  for (auto digit = packed.batch.rbegin(); digit != packed.batch.rend(); ++digit) {
    if (digit->stride != 0) digit->stride = std::exchange(elements, elements * digit->extent);
  }

  // A batch that is repeated is copied once. As integers, elements keep their bits.
  const DType bits = bits_of(dtype) == 8    ? DType::u8
                     : bits_of(dtype) == 16 ? DType::i16
                     : bits_of(dtype) == 32 ? DType::i32
                                            : DType::i64;
  const auto as_copied = [&](lower::Access access) {
    access.dtype = bits;
    if (is_gathered) return access;
    std::erase_if(access.map.batch, [](const lower::Digit& digit) { return digit.stride == 0; });
    access.map.batch = lower::normalized(access.map.batch);
    return access;
  };
  Work copy{.step = {.batches = distinct(packed.batch), .rows = rows, .columns = k}, .is_pack = true};
  for (lower::Access& panel : operand) {
    const int slot = static_cast<int>(copy.step.loads.size());
    copy.step.loads.push_back(as_copied(panel));
    copy.step.program.push_back({.op = ir::Op::input, .dtype = register_type(bits), .slot = slot});
    panel = {memory.allocate(elements * bytes_of(dtype)), dtype, packed};
    copy.step.stores.push_back({slot, as_copied(panel)});
    panel.map.batch = lower::normalized(panel.map.batch);
  }
  return copy;
}

}  // namespace fusemm::gpu
