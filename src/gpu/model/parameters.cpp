#include "gpu/model/parameters.hpp"

#include <bit>
#include <limits>

#include "target/indices.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {

CheckedLookup::CheckedLookup(const Parameters& parameters, const tile::LookupRef& ref)
    : launch_(parameters.launch),
      ref_(ref),
      index_(parameters.tensor(ref.index, ref.index_bytes)),
      extent_(parameters.word(ref.extent_slot(), gpu::Word::Kind::number).value) {
  parameters.check_digits({.rows = ref.places});
  require(launch_.wide_indices || extent_ <= std::numeric_limits<int>::max(), "{} places overflow 32 bits",
          extent_);
  if (ref.kind == tile::LookupKind::list) {
    members_ = parameters.address(ref.members_slot());
  } else if (ref.kind != tile::LookupKind::winner) {
    static_cast<void>(parameters.word(ref.fault_slot(), gpu::Word::Kind::fault));
  }
}

std::int64_t CheckedLookup::value(std::int64_t entry) const {
  return target::read_index(index_.read(entry), ref_.index_bytes == 4 ? DType::i32 : DType::i64, 0);
}

std::optional<std::int64_t> CheckedLookup::offset(std::int64_t entry) const {
  const std::int64_t place = ref_.wrapped(value(entry), extent_);
  if (place < 0 && ref_.kind == tile::LookupKind::winner) return std::nullopt;
  return offset_of_place(place);
}

std::vector<std::int64_t> CheckedLookup::member_offsets(std::int64_t entry) const {
  std::vector<std::int64_t> offsets;
  for (std::int64_t at = value(entry), end = value(entry + 1); at < end; ++at)
    offsets.push_back(offset_of_place(
        target::read_index(members_.region->read(members_.offset + 4 * at, 4, 4), DType::i32, 0)));
  return offsets;
}

std::int64_t CheckedLookup::offset_of_place(std::int64_t place) const {
  require(place >= 0 && place < extent_, "it follows the index {}, which is out of range for {} places",
          place, extent_);
  return ref_.places.offset<tile::i64>(launch_.tables.digits.data(), place);
}

std::optional<CheckedLookup> Parameters::lookup(const tile::LookupRef& ref) const {
  return ref.exists() ? std::optional(CheckedLookup(*this, ref)) : std::nullopt;
}

void Parameters::check_one_entry(const tile::AxisRef& axis, int vector) const {
  if (axis.count == 0 || vector == 1) return;
  const tile::FastDigit& digit = launch.tables.digits[axis.first];
  require(digit.stride == 0 && digit.extent.value % vector == 0,
          "a vector of {} elements has several entries in its index", vector);
}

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
