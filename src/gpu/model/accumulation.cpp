#include "gpu/model/accumulation.hpp"

#include "core/dtype.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {

Accumulation::Accumulation(const Parameters& parameters)
    : parameters_(parameters),
      shape_(parameters.launch.shape),
      accumulator_(parameters.launch.work->accumulator) {
  const gpu::Launch& launch = parameters.launch;
  const auto& [rows, columns] = shape_.map;
  require(!launch.loop->uses_tensor_cores || (rows.vector == 1 && rows.lanes == 8 && rows.repeats == 2 &&
                                              columns.vector == 2 && columns.lanes == 4),
          "the fragment map is not the one in which tensor cores leave their accumulators");
  for (std::size_t index = 0; index < launch.segments.size(); ++index) {
    const lower::Segment& segment = launch.work->segments()[index];
    feeds_.push_back({{{parameters, segment.left, launch.segments[index].left, true},
                       {parameters, segment.right, launch.segments[index].right, false}}});
  }
  values_ = {std::vector<Matrix>(shape_.left_panels), std::vector<Matrix>(shape_.right_panels)};
  for (Matrix& values : values_[0]) values.reset(shape_.tile_k, rows.extent());
  for (Matrix& values : values_[1]) values.reset(shape_.tile_k, columns.extent());
}

void Accumulation::run(std::span<ThreadBlock> cluster) {
  const gpu::Launch& launch = parameters_.launch;
  if (launch.work->parts > 0) add_parts(cluster.front());
  for (std::size_t segment = 0; segment < feeds_.size(); ++segment) {
    const tile::KRange range =
        cluster.front().item.range_in(launch.grid.segments[segment], feeds_.size() == 1);
    require(range.begin < range.end || shape_.empty_ranges, "it meets a segment of which it has no step");
    for (int step = range.begin; step < range.end; ++step, stage_ = (stage_ + 1) % shape_.stages) {
      multiply(segment, range,
               launch.loop->uses_tma ? range.in_order(step, shape_.tile_k)
                                     : range.remainder_first(step, shape_.tile_k),
               cluster);
    }
    const int slot = launch.segments[segment].scale_slot;
    if (slot < 0 || !range.takes_scale()) continue;
    for (ThreadBlock& block : cluster) rescale(parameters_.scalar(slot).real, block);
  }
}

void Accumulation::multiply(std::size_t segment, tile::KRange<tile::i64> range, tile::KStep<tile::i64> step,
                            std::span<ThreadBlock> cluster) {
  for (OperandFeed& feed : feeds_[segment]) feed.load(cluster, stage_, range, step);
  for (ThreadBlock& block : cluster) {
    if (!block.is_inside()) continue;
    for (const int side : {0, 1}) {
      for (int panel = 0; panel < std::ssize(values_[side]); ++panel)
        feeds_[segment][side].read(block, panel, stage_, step, values_[side][panel]);
    }
    for (int panel = 0; panel < panels_of(shape_); ++panel) {
      multiply_add(values_[0][panel % shape_.left_panels], values_[1][panel % shape_.right_panels],
                   {block.rows, block.columns, step.count}, accumulator_, block.accumulators[panel]);
    }
  }
}

void Accumulation::rescale(double scale, ThreadBlock& block) const {
  for (Matrix& panel : block.accumulators) {
    for (double& value : std::span(panel.row(0), block.rows * panel.pitch()))
      value = accumulated(value * scale, accumulator_);
  }
}

/// A row's last vector takes in padding, which nothing uses. Being aligned, it cannot leave the workspace.
void Accumulation::add_parts(ThreadBlock& block) const {
  const gpu::Launch& launch = parameters_.launch;
  const HostItem& item = block.item;
  const int vector = shape_.map.columns.vector;
  const auto parts = static_cast<int>(launch.grid.segments[0].k);
  require(parts == launch.work->parts, "K is not covered exactly once: it adds {} of {} parts", parts,
          launch.work->parts);
  parameters_.check_vector(launch.partials.columns, vector, bytes_of(accumulator_));
  for (int panel = 0; panel < shape_.right_panels; ++panel) {
    const CheckedTensor tensor = parameters_.tensor(launch.partials, bytes_of(accumulator_), panel);
    for (std::int64_t line = 0; line < parts * block.rows; ++line) {
      const auto batch = static_cast<int>(std::int64_t{item.batch} * parts + line / block.rows);
      for (std::int64_t column = 0; column < block.columns; column += vector) {
        const std::int64_t count = count_inside(column, vector, block.columns);
        const std::int64_t offset =
            tensor.offset(batch, item.rows.first + line % block.rows, item.columns.first + column);
        double part[kChunkBytes];
        widen(tensor.read(offset, count, vector), accumulator_, count, part, 1);
        double* const total = block.accumulators[panel].row(line % block.rows) + column;
        for (std::int64_t i = 0; i < count; ++i) total[i] = accumulated(total[i] + part[i], accumulator_);
      }
    }
  }
}

}  // namespace fusemm::model
