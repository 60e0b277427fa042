// How a kernel gathers or scatters. Each entry of an index tensor is a "place" along one more axis of the
// indexed tensor.
#pragma once

#include "gpu/tile/tensor.hpp"

namespace fusemm::tile {

/// As lower::Lookup::Kind, after `none`.
enum class LookupKind : int { none, checked, wrapping, winner, list };

/// What is fixed about a lookup when its kernel is compiled.
struct LookupRef {
  LookupKind kind = LookupKind::none;
  TensorRef index;
  int index_bytes = 8;
  AxisRef places;

  [[nodiscard]] constexpr bool exists() const { return kind != LookupKind::none; }

  [[nodiscard]] constexpr bool by_column() const { return index.columns.count > 0; }

  /// The words after the index's address. All kinds have the extent. A list then has its members, and a
  /// checked or wrapping index has the tag and the address of a FaultRecord.
  [[nodiscard]] constexpr int extent_slot() const { return index.slot + 1; }
  [[nodiscard]] constexpr int members_slot() const { return index.slot + 2; }
  [[nodiscard]] constexpr int tag_slot() const { return index.slot + 2; }
  [[nodiscard]] constexpr int fault_slot() const { return index.slot + 3; }

  /// Counts a negative index from the end, if the kind wraps. The result may still be out of range.
  [[nodiscard]] constexpr i64 wrapped(i64 value, i64 extent) const {
    return kind == LookupKind::wrapping && value < 0 ? value + extent : value;
  }
};

/// What a kernel leaves in the host's memory before it traps on a bad index or end.
struct alignas(16) FaultRecord {
  i64 value = 0;
  u64 tag = 0;  ///< Never 0. It tells the host which tensor held the value.
};

}  // namespace fusemm::tile
