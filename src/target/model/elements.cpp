#include "target/model/elements.hpp"

#include "core/dtype.hpp"
#include "lower/interpret.hpp"
#include "target/indices.hpp"

namespace fusemm::model {
namespace {

std::int64_t offset_in(const lower::IndexMap& map, Coordinates at) {
  return map.offset + offset_of(map.batch, at.batch) + offset_of(map.row, at.row) +
         offset_of(map.column, at.column);
}

}  // namespace

std::optional<std::int64_t> offset_at(GlobalMemory& memory, const lower::Access& access, Coordinates at) {
  if (!access.lookup) return offset_in(access.map, at);
  const auto& [buffer, dtype, map] = access.lookup->index;
  const std::int64_t place =
      target::place_of(*access.lookup, memory.index_at(buffer, dtype, offset_in(map, at)));
  if (place < 0) return std::nullopt;
  return offset_in(access.map, at) + offset_of(access.lookup->digits, place);
}

Element load_at(GlobalMemory& memory, const lower::Access& access, Coordinates at) {
  const std::int64_t size = bytes_of(access.dtype);
  const auto element = [&](std::int64_t offset) {
    return load_element(memory.region(access.buffer).read(offset * size, size, size), access.dtype);
  };
  if (!access.lookup || access.lookup->kind != lower::Lookup::Kind::list)
    return element(offset_at(memory, access, at).value());
  const lower::Lookup& list = *access.lookup;
  const auto bound = [&](int side) {
    return memory.index_at(list.index.buffer, DType::i32, offset_in(list.index.map, at) + side);
  };
  const lower::Reducer sum(ir::Op::sum, register_type(access.dtype));
  lower::Reducer::State total = lower::Reducer::single({.real = -0.0});
  for (std::int64_t member = bound(0); member < bound(1); ++member) {
    const std::int64_t place = memory.index_at(list.members, DType::i32, member);
    total = sum.combine(
        total, lower::Reducer::single(element(offset_in(access.map, at) + offset_of(list.digits, place))));
  }
  return total.value;
}

void reopen_outputs(const lower::Step& step, GlobalMemory& memory, bool all) {
  for (const lower::Access& write : writes_of(step)) {
    if (!all && !step.overwrites && !memory.overwrites(write)) continue;
    if (step.overwrites) memory.allow_exchange(memory.region(write.buffer));
    const std::int64_t size = bytes_of(write.dtype);
    const bool ends_in_padding = std::ranges::any_of(step.stores, [&](const lower::Store& store) {
      return store.target == write && store.ends_in_padding;
    });
    const auto reopen = [&](std::int64_t first) {
      const std::int64_t end = ends_in_padding ? round_up(first + size, lower::kMaxAlignment) : first + size;
      for (std::int64_t byte = first; byte < end; byte += size)
        memory.region(write.buffer).reopen(byte, size);
    };
    for (std::int64_t line = 0; line < step.batches * step.rows; ++line) {
      for (std::int64_t column = 0; column < step.columns; ++column) {
        if (const auto offset = offset_at(memory, write, {line / step.rows, line % step.rows, column}))
          reopen(*offset * size);
      }
    }
  }
}

}  // namespace fusemm::model
