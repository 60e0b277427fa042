#include "gpu/plan/tensors.hpp"

#include <bit>
#include <cstdlib>

namespace fusemm::gpu {
namespace {

int vector_along(const lower::IndexMap& map, const lower::Digits& axis, int aligned_elements, Tail tail) {
  if (!is_contiguous(axis)) return 1;
  auto bits = static_cast<std::uint64_t>(aligned_elements);
  if (tail == Tail::whole || axis.size() > 1) bits |= axis.back().extent;
  for (const lower::Digits* digits : {&map.batch, &map.row, &map.column}) {
    for (const lower::Digit& digit : *digits) {
      if (&digit != &axis.back()) bits |= digit.stride;
    }
  }
  return 1 << std::countr_zero(bits);
}

int aligned_elements(Panels panels, const Memory& memory) {
  return std::max<int>(memory.alignment(panels) / bytes_of(panels.front().dtype), 1);
}

tile::AxisRef add_axis(Tables& tables, const lower::Digits& digits) {
  tile::AxisRef axis{.first = static_cast<int>(tables.digits.size())};
  if (lower::is_broadcast(digits)) return axis;
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) {
    tables.digits.push_back({tile::Divisor::of(digit->extent), digit->stride});
  }
  axis.count = static_cast<int>(digits.size());
  axis.contiguous = is_contiguous(digits);
  return axis;
}

}  // namespace

lower::IndexMap with_unit_digits(lower::IndexMap map) {
  // The stride is never used, so it is whatever suits the widest access.
  const auto unit = [](const lower::Digits& other) -> lower::Digits {
    return {{1, is_contiguous(other) ? lower::kMaxAlignment : 1}};
  };
  if (map.column.empty()) map.column = unit(map.row);
  if (map.row.empty()) map.row = unit(map.column);
  return map;
}

std::int64_t distinct(const lower::Digits& digits) {
  std::int64_t count = 1;
  for (const lower::Digit& digit : digits) count *= digit.stride == 0 ? 1 : digit.extent;
  return count;
}

double distinct_bytes(const lower::Access& access) {
  double count = 1;
  double span = 1;  // The smaller of the two where digits overlap.
  for (const lower::Digits* axis : {&access.map.batch, &access.map.row, &access.map.column}) {
    count *= static_cast<double>(distinct(*axis));
    for (const auto [extent, stride] : *axis) span += static_cast<double>((extent - 1) * std::abs(stride));
  }
  return static_cast<double>(bytes_of(access.dtype)) * std::min(count, span);
}

int column_vector(const lower::Access& access, const Memory& memory, Tail tail) {
  return vector_along(access.map, access.map.column, aligned_elements(only(access), memory), tail);
}

int operand_vector(Panels panels, const Memory& memory, Tail tail) {
  const lower::IndexMap& map = panels.front().map;
  return vector_along(map, is_transposed(map) ? map.row : map.column, aligned_elements(panels, memory), tail);
}

tile::TensorRef add_digits(Tables& tables, const lower::IndexMap& map) {
  return {.batch = add_axis(tables, map.batch),
          .rows = add_axis(tables, map.row),
          .columns = add_axis(tables, map.column)};
}

int add_word(Tables& tables, const Word& word) {
  tables.words.push_back(word);
  return static_cast<int>(tables.words.size()) - 1;
}

int add_address(Tables& tables, lower::Buffer buffer, std::int64_t offset_bytes) {
  return add_word(tables, {Word::Kind::address, offset_bytes, buffer});
}

tile::TensorRef add_tensor(Tables& tables, Panels panels, int vector) {
  tile::TensorRef ref = add_digits(tables, panels.front().map);
  ref.slot = static_cast<int>(tables.words.size());
  ref.vector = vector;
  for (const auto& [buffer, dtype, map] : panels) add_address(tables, buffer, map.offset * bytes_of(dtype));
  return ref;
}

}  // namespace fusemm::gpu
