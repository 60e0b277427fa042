#include "gpu/model/parameters.hpp"

#include <bit>

#include "target/model/fault.hpp"

namespace fusemm::model {

const gpu::Word& Parameters::word(int slot, gpu::Word::Kind kind) const {
  const std::vector<gpu::Word>& words = launch.tables.words;
  require(slot >= 0 && slot < std::ssize(words), "word {} is out of bounds: there are {}", slot,
          words.size());
  require(words[slot].kind == kind, "word {} is not of the kind that the kernel takes it for", slot);
  return words[slot];
}

Address Parameters::address(int slot) const {
  const gpu::Word& found = word(slot, gpu::Word::Kind::address);
  return {&memory.region(found.buffer), found.value};
}

CheckedTensor Parameters::tensor(const tile::TensorRef& ref, std::int64_t element_bytes, int panel) const {
  check_digits(ref);
  return {launch, ref, address(ref.slot + panel), element_bytes};
}

Element Parameters::scalar(int slot) const {
  const gpu::Word& found = word(slot, gpu::Word::Kind::scalar);
  const double value = found.scale.constant * (found.scale.scalar ? memory.scalar(*found.scale.scalar) : 1);
  return convert({.real = value}, DType::f64, found.dtype);
}

std::vector<Element> Parameters::scalars() const {
  std::vector<Element> values;
  int slot = launch.first_scalar_slot;
  for (const lower::Instruction& instruction : launch.work->step.program) {
    if (instruction.op == ir::Op::scalar) values.push_back(scalar(slot++));
  }
  return values;
}

void Parameters::check_digits(const tile::TensorRef& ref) const {
  for (const tile::AxisRef& axis : {ref.batch, ref.rows, ref.columns}) {
    require(axis.first >= 0 && axis.first + axis.count <= std::ssize(launch.tables.digits),
            "digits {} to {} are out of bounds: there are {}", axis.first, axis.first + axis.count,
            launch.tables.digits.size());
  }
}

void Parameters::check_vector(const tile::AxisRef& axis, int vector, std::int64_t element_bytes) const {
  require(std::has_single_bit(static_cast<unsigned>(vector)) && vector * element_bytes <= kChunkBytes,
          "no instruction moves a vector of {} elements of {} bytes", vector, element_bytes);
  if (vector == 1) return;
  const bool is_unbroken =
      axis.count == 1 || (axis.count > 1 && launch.tables.digits[axis.first].extent.value % vector == 0);
  require(axis.contiguous && is_unbroken, "a vector of {} elements straddles a break in its tensor's layout",
          vector);
}

}  // namespace fusemm::model
