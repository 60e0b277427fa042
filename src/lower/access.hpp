// How a step reads or writes a tensor: a map from (batch, row, column) to an offset in a buffer.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "fusemm/tensor.hpp"

namespace fusemm::lower {

struct Digit {
  std::int64_t extent = 1;
  std::int64_t stride = 0;

  friend bool operator==(const Digit&, const Digit&) = default;
};

/// One axis as a mixed-radix number, most significant digit first. The extents multiply to the axis's.
/// No digit has extent 1, and neighbours that could be one digit are. A broadcast has stride 0.
using Digits = std::vector<Digit>;

/// What `index` along one axis adds to an offset.
inline std::int64_t offset_of(const Digits& digits, std::int64_t index) {
  std::int64_t offset = 0;
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) {
    offset += index % digit->extent * digit->stride;
    index /= digit->extent;
  }
  return offset;
}

/// Whether the offset is the same all along the axis.
inline bool is_broadcast(const Digits& digits) {
  return digits.empty() || (digits.size() == 1 && digits[0].stride == 0);
}

/// From (batch, row, column) to an offset in elements: the sum of each digit times its stride.
struct IndexMap {
  std::int64_t offset = 0;
  Digits batch;
  Digits row;
  Digits column;

  friend bool operator==(const IndexMap&, const IndexMap&) = default;
};

struct Buffer {
  enum class Kind : std::uint8_t { argument, result, temporary };
  Kind kind = Kind::argument;
  int index = 0;

  friend bool operator==(const Buffer&, const Buffer&) = default;
};

/// Integers in memory, i32 or i64, that say where other elements lie.
struct IndexTensor {
  Buffer buffer;
  DType dtype = DType::i64;
  IndexMap map;
  friend bool operator==(const IndexTensor&, const IndexTensor&) = default;
};

/// One more axis of an access, along which an index tensor gives each element's place.
struct Lookup {
  enum class Kind : std::uint8_t {
    checked,   ///< A place outside the extent fails the call.
    wrapping,  ///< The same, but negative ones count from the end.
    winner,    ///< From an Inversion. Where it is negative, nothing is stored.
    list,      ///< From an Inversion. A load adds up the `members` from this entry to the next, from -0.
  };
  Kind kind = Kind::checked;
  IndexTensor index;
  std::int64_t extent = 1;
  Digits digits;
  Buffer members;  ///< Of i32.
  friend bool operator==(const Lookup&, const Lookup&) = default;
};

struct Access {
  Buffer buffer;
  DType dtype = DType::f32;
  IndexMap map;
  std::optional<Lookup> lookup;  ///< Codes, their tables and the target of a reduction never have one.
  /// It loads the values of a quantized argument, as f32. Its offsets count codes.
  bool is_decoded = false;
  friend bool operator==(const Access&, const Access&) = default;
};

/// The least and the greatest offset that an access can have.
std::pair<std::int64_t, std::int64_t> reach_of(const Access& access);

/// Calls visit(map) on the access's own, and on that of its index.
template <class SomeAccess, class Visit>
void for_each_map(SomeAccess& access, Visit visit) {
  visit(access.map);
  if (access.lookup) visit(access.lookup->index.map);
}

}  // namespace fusemm::lower
