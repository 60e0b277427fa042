#include "gpu/model/top_k.hpp"

#include "core/dtype.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {

TopKPort::TopKPort(const Parameters& parameters, const Interpreter& program, std::size_t index)
    : parameters_(parameters),
      program_(program),
      index_(index),
      top_(parameters.launch.work->step.reductions[index].top.value()),
      plan_(parameters.launch.folds[index]),
      memory_(parameters.tensor(parameters.launch.reductions[index].ref, plan_.state_bytes)) {
  const gpu::Launch& launch = parameters.launch;
  require(launch.shape.ragged_columns || launch.grid.columns % launch.shape.map.columns.extent() == 0,
          "padding enters a list of the best");
  require(plan_.fold.width * tile::kWarpSize == tile::kFoldThreads,
          "a block cannot merge the lists of {} rows", plan_.fold.width);
}

TopKPort::KeptList& TopKPort::list_for(const Warp& warp, std::int64_t row, int column_warp) {
  const tile::Shape& shape = parameters_.launch.shape;
  const tile::SweepSlot slot(shape, parameters_.launch.grid.schedule, warp.block->item.columns.tile);
  const std::int64_t offset =
      memory_.offset(warp.batch, row, slot.index * shape.map.columns.warps + column_warp);
  KeptList& list = lists_[offset];
  if (slot.goes_on) {
    require(!list.entries.empty() && list.warp == warp.name(),
            "a warp reads back a list that it has not written");
    return list;
  }
  for (int rank = 0; rank < top_.count; ++rank) std::ignore = memory_.write(offset + rank);
  return list = {std::vector<lower::RankedElement>(top_.count), warp.name()};
}

void TopKPort::update_lists(const Warp& warp) {
  const Plane& values = program_.planes().reduced[index_];
  const std::int64_t width = warp.columns.size();
  for (std::int64_t i = 0; i < warp.rows.size(); ++i) {
    for (int other = 1; other < warp.across; ++other) list_for(warp, warp.rows[i], other);
    KeptList& list = list_for(warp, warp.rows[i], warp.coord.column.warp);
    for (std::int64_t j = 0; j < width; ++j) {
      const std::int64_t column = warp.columns[j];
      require(std::exchange(list.last_column, column) < column, "a list meets its columns out of order");
      lower::insert_ranked(list.entries, {values[i * width + j], column}, top_.largest);
    }
    list.seen += width;
  }
}

void TopKPort::merge_lists() const {
  const gpu::Launch& launch = parameters_.launch;
  const tile::FoldParams& fold = plan_.fold;
  const DType type = program_.type_of(launch.work->step.reductions[index_].value);
  const CheckedTensor positions = parameters_.tensor(plan_.target, bytes_of(DType::i64));
  const CheckedTensor values = parameters_.tensor(plan_.target, bytes_of(type), 1);
  for (std::int64_t output = 0; output < fold.outputs; ++output) {
    std::vector<lower::RankedElement> merged(top_.count);
    std::int64_t seen = 0;
    for (std::int64_t slot = 0; slot < fold.slots; ++slot) {
      const auto list = lists_.find((output * fold.slots + slot) * top_.count);
      require(list != lists_.end(), "a merge reads a list that was not written");
      for (const lower::RankedElement& entry : list->second.entries)
        lower::insert_ranked(merged, entry, top_.largest);
      seen += list->second.seen;
    }
    require(seen == fold.count, "the lists of a row take in {} elements, not {}", seen, fold.count);
    auto offset = plan_.target.offset<tile::i64>(launch.tables.digits.data(), 0, 0, output);
    for (const lower::RankedElement& entry : merged) {
      store_element(values.write(offset), entry.value, type, type);
      store_element(positions.write(offset++), {.integer = entry.position}, DType::i64, DType::i64);
    }
  }
}

}  // namespace fusemm::model
