// Where the elements of an access lie, if it may have a lookup.
#pragma once

#include <algorithm>

#include "cpu/call.hpp"
#include "cpu/patch.hpp"

namespace fusemm::cpu {

/// Calls visit(patch, the offset of its entry in the index) for each part of the block that has one entry.
template <class Visit>
void for_each_entry(const lower::Access& access, const Block& block, const Visit& visit) {
  const lower::IndexMap& index = access.lookup->index.map;
  const std::int64_t height = lower::is_broadcast(index.row) ? block.rows.count : 1;
  const std::int64_t width = lower::is_broadcast(index.column) ? block.columns.count : 1;
  for (std::int64_t row = 0; row < block.rows.count; row += height) {
    const std::int64_t start = row_offset(index, block.batch, block.rows.first + row);
    for (std::int64_t column = 0; column < block.columns.count; column += width) {
      const std::int64_t entry = start + offset_at(index.column, block.columns.first + column);
      for_each_patch(access.map,
                     {block.batch, block.rows.part(row, height), block.columns.part(column, width)},
                     [&](Patch patch) {
                       patch.row += row;
                       patch.column += column;
                       visit(patch, entry);
                     });
    }
  }
}

/// The patches of any access whose lookup is not a `list`. Elements that a store skips are left out.
template <class Visit>
void for_each_patch(const Call& call, const lower::Access& access, const Block& block, const Visit& visit) {
  if (!access.lookup) return for_each_patch(access.map, block, visit);
  const lower::Lookup& lookup = *access.lookup;
  for_each_entry(access, block, [&](Patch patch, std::int64_t entry) {
    const std::int64_t place =
        target::place_of(lookup, call.index_at(lookup.index.buffer, lookup.index.dtype, entry));
    if (place < 0) return;
    patch.offset += offset_at(lookup.digits, place);
    visit(patch);
  });
}

}  // namespace fusemm::cpu
