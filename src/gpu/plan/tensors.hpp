// From a step's index maps to the references that a kernel is compiled with, and the tables behind them.
#pragma once

#include <cstdint>
#include <span>

#include "gpu/plan/launch.hpp"
#include "gpu/plan/memory.hpp"

namespace fusemm::gpu {

/// One tensor, or the panels of an operand.
using Panels = std::span<const lower::Access>;

inline Panels only(const lower::Access& access) { return {&access, 1}; }

/// An axis of extent 1 has no digit, and would compile to another kernel than a longer one. This gives it a
/// digit.
lower::IndexMap with_unit_digits(lower::IndexMap map);

inline bool is_contiguous(const lower::Digits& axis) { return !axis.empty() && axis.back().stride == 1; }

/// Whether memory runs down the rows, as tile::TensorRef::transposed says.
inline bool is_transposed(const lower::IndexMap& map) {
  return is_contiguous(map.row) && !is_contiguous(map.column);
}

/// Whether they differ only in their addresses.
inline bool are_alike(const lower::Access& a, const lower::Access& b) {
  return a.dtype == b.dtype && a.map.batch == b.map.batch && a.map.row == b.map.row &&
         a.map.column == b.map.column && a.lookup == b.lookup;
}

/// How many different offsets the digits give.
std::int64_t distinct(const lower::Digits& digits);
double distinct_bytes(const lower::Access& access);

/// The elements between the lines of a scratch tensor: whole cache lines, or whole vectors if a line is
/// short.
std::int64_t padded_pitch(std::int64_t length, DType dtype);

/// Whether a vector may reach past the end of its axis.
enum class Tail : std::uint8_t { whole, partial };

/// The elements of the widest aligned access along the columns, up to 16 bytes.
int column_vector(const lower::Access& access, const Memory& memory, Tail tail = Tail::whole);
/// The same along whichever axis is contiguous.
int operand_vector(Panels panels, const Memory& memory, Tail tail, RaggedAxis ragged);

/// A reference with no slot yet.
tile::TensorRef add_digits(Tables& tables, const lower::IndexMap& map);
int add_word(Tables& tables, const Word& word);
int add_address(Tables& tables, lower::Buffer buffer, std::int64_t offset_bytes = 0);
/// `fault` says whether a bad value is reported as an index or as a group's end.
tile::LookupRef add_lookup(Tables& tables, const std::optional<lower::Lookup>& lookup,
                           Word::Kind fault = Word::Kind::bad_index);

/// For plain loads and stores.
tile::TensorRef add_tensor(Tables& tables, Panels panels, int vector);

}  // namespace fusemm::gpu
