#include "gpu/model/epilogue.hpp"

#include <utility>
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

void check_ports(std::string_view role, const std::vector<gpu::Port>& ports, std::size_t wanted,
                 gpu::PortKind first, gpu::PortKind last) {
  require(ports.size() == wanted, "it has {} ports for {} {}", ports.size(), wanted, role);
  for (const gpu::Port& port : ports)
    require(port.kind >= first && port.kind <= last, "one of its {} has the wrong kind of port", role);
}

void check_ports(const gpu::Launch& launch) {
  using enum gpu::PortKind;
  const lower::Step& step = launch.work->step;
  check_ports("loads", launch.loads, step.loads.size(), direct_load, staged_load);
  check_ports("indices", launch.indices, step.indices.size(), indices, indices);
  check_ports("stores", launch.stores, step.stores.size(), direct_store, coalesced_store);
  for (std::size_t index = 0; index < step.stores.size(); ++index) {
    require(launch.stores[index].lookup.exists() == step.stores[index].target.lookup.has_value(),
            "a store and its lookup do not belong together");
  }
  check_ports("reductions", launch.reductions, step.reductions.size(), row_reduction, top_k);
  require(launch.folds.size() == step.reductions.size(), "it has {} folds for {} reductions",
          launch.folds.size(), step.reductions.size());
  if (!lower::reduces_in_program(step)) return;
  const tile::AxisMap& columns = launch.shape.map.columns;
  const tile::AxisMap& rows = launch.shape.map.rows;
  const int totals_end = launch.totals_offset + launch.shape.warps() * kChunkBytes;
  const bool shares_rows = !step.product && rows.extent() == rows.warps && totals_end <= launch.shared_bytes;
  require((columns.warps == 1 || shares_rows) && columns.extent() >= launch.grid.columns,
          "no warp spans the rows that the program reduces");
  require(launch.shape.ragged_columns || columns.extent() == launch.grid.columns,
          "padding enters a reduction");
}

}  // namespace

EpilogueReplay::EpilogueReplay(const Parameters& parameters)
    : parameters_(parameters),
      step_(parameters.launch.work->step),
      program_(step_, panels_of(parameters.launch.shape), parameters.scalars()) {
  const gpu::Launch& launch = parameters.launch;
  check_ports(launch);
  if (launch.shape.split == tile::Split::fix_up) fix_up_.emplace(parameters);
  if (launch.shape.split == tile::Split::cluster) cluster_sum_.emplace(launch);
  int staged_bytes = 0;
  for (std::size_t i = 0; i < step_.loads.size(); ++i) {
    staged_bytes +=
        loads_.emplace_back(parameters, launch.loads[i], step_.loads[i].dtype).staged_load_bytes();
  }
  require(staged_bytes == launch.staged_load_bytes, "a load barrier waits for {} bytes, but {} arrive",
          launch.staged_load_bytes, staged_bytes);
  for (const gpu::Port& port : launch.indices) parameters.check_digits(port.ref);
  for (std::size_t i = 0; i < step_.stores.size(); ++i)
    stores_.emplace_back(parameters, launch.stores[i], step_.stores[i].target.dtype);
  for (std::size_t i = 0; i < step_.reductions.size(); ++i) {
    if (step_.reductions[i].top) {
      selections_.emplace_back(parameters, program_, i);
    } else {
      reductions_.emplace_back(parameters, program_, i);
    }
  }
}

void EpilogueReplay::run(ThreadBlock& block, int cluster, int rank, int consumer) {
  const tile::Shape& shape = parameters_.launch.shape;
  const HostItem& item = block.item;
  // A cluster may reach past the last tile.
  if (shape.cluster_size() > 1 && !block.is_inside()) return;
  warp_.block = &block;
  warp_.rank = rank;
  warp_.cluster = cluster;
  warp_.batch = shape.split == tile::Split::separate ? item.batch * item.parts + item.part : item.batch;
  // Warps that reduce a row together are replayed as one.
  tile::AxisMap columns = shape.map.columns;
  warp_.across = lower::reduces_in_program(step_) ? std::exchange(columns.warps, 1) : 1;
  columns.blocks *= warp_.across;
  for (int warp = 0; warp < shape.map.warps() / warp_.across; ++warp) {
    warp_.index = consumer * shape.map.warps() + warp;
    warp_.coord = shape.map.coord(warp, 0);
    warp_.rows.reset(shape.map.rows, warp_.coord.row.warp, item.rows.first, block.rows);
    warp_.columns.reset(columns, warp_.coord.column.warp, item.columns.first, block.columns);
    program_.resize(warp_.rows.size(), warp_.columns.size());
    if (collect_accumulators(item)) run_warp();
  }
}

bool EpilogueReplay::collect_accumulators(const HostItem& item) {
  const gpu::Launch& launch = parameters_.launch;
  accumulators_.clear();
  for (const Matrix& panel : warp_.block->accumulators) {
    for (std::int64_t i = 0; i < warp_.rows.size(); ++i) {
      const double* const row = panel.row(warp_.rows.in_tile(i));
      for (std::int64_t j = 0; j < warp_.columns.size(); ++j)
        accumulators_.push_back(row[warp_.columns.in_tile(j)]);
    }
  }
  const int warp = warp_.index % launch.shape.map.warps();
  if (fix_up_ && item.parts > 1 && !fix_up_->gather(item, warp_.rank, warp, accumulators_)) return false;

  if (cluster_sum_ && !cluster_sum_->gather(item, warp, accumulators_)) return false;
  const double* sum = accumulators_.data();
  for (Plane& panel : program_.planes().products) {
    for (std::int64_t at = 0; at < warp_.rows.size() * warp_.columns.size(); ++at)
      panel[at] = element_of_sum(*sum++, launch.work->accumulator);
  }
  return true;
}

void EpilogueReplay::run_warp() {
  const gpu::Launch& launch = parameters_.launch;
  Planes& planes = program_.planes();
  for (std::size_t slot = 0; slot < loads_.size(); ++slot) loads_[slot].load(warp_, planes.loads[slot]);
  for (std::size_t slot = 0; slot < launch.indices.size(); ++slot) {
    const tile::TensorRef& ref = launch.indices[slot].ref;
    const CheckedTensor numbers(launch, ref, {}, 1);
    const std::int64_t first = parameters_.word(ref.slot, gpu::Word::Kind::number).value;
    Element* value = planes.indices[slot].data();
    for (std::int64_t i = 0; i < warp_.rows.size(); ++i) {
      for (std::int64_t j = 0; j < warp_.columns.size(); ++j)
        *value++ = {.integer = first + numbers.offset(warp_.batch, warp_.rows[i], warp_.columns[j])};
    }
  }
  program_.run();
  for (std::size_t slot = 0; slot < stores_.size(); ++slot) {
    stores_[slot].store(warp_, planes.stores[slot], program_.type_of(step_.stores[slot].value));
  }
  for (ReductionPort& reduction : reductions_) reduction.write_partials(warp_);
  for (TopKPort& selection : selections_) selection.update_lists(warp_);
}

void EpilogueReplay::fold() const {
  for (const ReductionPort& reduction : reductions_) reduction.fold();
  for (const TopKPort& selection : selections_) selection.merge_lists();
}

}  // namespace fusemm::model
