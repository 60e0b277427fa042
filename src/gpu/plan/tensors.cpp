#include "gpu/plan/tensors.hpp"

#include <bit>
#include <cstdlib>

#include "core/integers.hpp"

namespace fusemm::gpu {
namespace {

int vector_along(const lower::Access& access, lower::Digits lower::IndexMap::*along, int aligned_elements,
                 Tail tail) {
  const lower::IndexMap& map = access.map;
  const lower::Digits& axis = map.*along;
  if (!is_contiguous(axis)) return 1;
  auto bits = static_cast<std::uint64_t>(aligned_elements);
  if (const auto& lookup = access.lookup) {
    // All elements of a vector must share one entry of the index.
    const lower::Digits& entries = lookup->index.map.*along;
    if (!lower::is_broadcast(entries)) bits |= entries.back().stride == 0 ? entries.back().extent : 1;
    for (const lower::Digit& digit : lookup->digits) bits |= digit.stride;
  }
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
  double span = 1;  // Less than the count where digits overlap, as sliding windows do.
  for (const lower::Digits* axis : {&access.map.batch, &access.map.row, &access.map.column}) {
    count *= static_cast<double>(distinct(*axis));
    for (const auto [extent, stride] : *axis) span += static_cast<double>((extent - 1) * std::abs(stride));
  }
  double places = 1;
  if (const auto& lookup = access.lookup) {
    const lower::IndexMap& index = lookup->index.map;
    const std::int64_t entries = distinct(index.batch) * distinct(index.row) * distinct(index.column);
    places = static_cast<double>(lookup->kind == lower::Lookup::Kind::list
                                     ? distinct(lookup->digits)
                                     : std::min(distinct(lookup->digits), entries));
  }
  return static_cast<double>(access.is_decoded ? 1 : bytes_of(access.dtype)) * std::min(count, span) * places;
}

std::int64_t padded_pitch(std::int64_t length, DType dtype) {
  const std::int64_t bytes = length * bytes_of(dtype);
  return round_up(bytes, bytes > tile::kLineBytes ? tile::kLineBytes : lower::kMaxAlignment) /
         bytes_of(dtype);
}

int column_vector(const lower::Access& access, const Memory& memory, Tail tail) {
  if (access.is_decoded) {
    constexpr int kCodes = 8;
    const bool is_whole = (access.map.offset | memory.form_of(access.buffer).group()) % kCodes == 0;
    return is_whole && vector_along(access, &lower::IndexMap::column, kCodes, tail) == kCodes ? kCodes : 1;
  }
  return vector_along(access, &lower::IndexMap::column, aligned_elements(only(access), memory), tail);
}

int operand_vector(Panels panels, const Memory& memory, Tail tail, RaggedAxis ragged) {
  const bool runs_down = is_transposed(panels.front().map);
  if (ragged == (runs_down ? RaggedAxis::rows : RaggedAxis::columns)) return 1;
  return vector_along(panels.front(), runs_down ? &lower::IndexMap::row : &lower::IndexMap::column,
                      aligned_elements(panels, memory), tail);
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

tile::LookupRef add_lookup(Tables& tables, const std::optional<lower::Lookup>& lookup, Word::Kind fault) {
  if (!lookup) return {};
  const auto& [buffer, dtype, map] = lookup->index;
  const lower::Access index{buffer, dtype, map};
  const tile::LookupRef ref{static_cast<tile::LookupKind>(static_cast<int>(lookup->kind) + 1),
                            add_tensor(tables, only(index), 1), static_cast<int>(bytes_of(dtype)),
                            add_axis(tables, lookup->digits)};
  add_word(tables, {Word::Kind::number, lookup->extent});
  if (ref.kind == tile::LookupKind::list) {
    add_address(tables, lookup->members);
  } else if (ref.kind != tile::LookupKind::winner) {
    add_word(tables, {fault, lookup->extent, buffer});
    add_word(tables, {Word::Kind::fault});
  }
  return ref;
}

tile::TensorRef add_tensor(Tables& tables, Panels panels, int vector) {
  tile::TensorRef ref = add_digits(tables, panels.front().map);
  ref.slot = static_cast<int>(tables.words.size());
  ref.vector = vector;
  for (const lower::Access& panel : panels)
    add_address(tables, panel.buffer, panel.map.offset * bytes_of(panel.dtype));
  return ref;
}

}  // namespace fusemm::gpu
