#include "npu/model/cube.hpp"

#include <algorithm>

#include "core/dtype.hpp"
#include "npu/rules.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

/// Of every transfer between a core's buffers.
constexpr std::int64_t kTransferAlignment = 32;

void check_buffers(const npu::Chip& chip, const npu::CubePlan& plan) {
  const Tiling& tiling = plan.choice.tiling;
  require(std::ranges::all_of(tiling.base_shape,
                              [](std::int64_t side) { return side > 0 && side % npu::kCubeSide == 0; }),
          "base block {} is misaligned: its sides must be multiples of {}", join(tiling.base_shape, "x"),
          npu::kCubeSide);
  require(tiling.base_shape[npu::kK] % npu::k_unit(plan.operands) == 0, "{}",
          npu::describe_misalignment(tiling.base_shape[npu::kK], plan.operands));
  const npu::CubeBuffers needed = npu::footprint(tiling, plan.operands);
  require(npu::fits(needed, chip.buffers), "{}", npu::describe_overflow(needed, chip.buffers));
  for (const int axis : npu::kOperandAxes) {
    require(npu::blocks_per_load(tiling, axis) <= tiling.depths[axis],
            "a load of {} base blocks of {} overflows its {} in L1", npu::blocks_per_load(tiling, axis),
            axis == npu::kM ? 'A' : 'B', tiling.depths[axis]);
  }
}

}  // namespace

Cube::Cube(const npu::Chip& chip, const npu::CubePlan& plan, const lower::Product& product,
           GlobalMemory& memory)
    : tiling_(plan.choice.tiling),
      accumulator_(register_type(product.segments.front().left.dtype())),
      l1_("L1", chip.buffers.l1) {
  check_buffers(chip, plan);
  require(tiling_.core_shape[npu::kK] == product.k(), "K is not covered exactly once: a core takes {} of {}",
          tiling_.core_shape[npu::kK], product.k());
  std::int64_t l1_start = 0;
  for (const int axis : npu::kOperandAxes) {
    const lower::Segment& segment = product.segments.front();
    const lower::Access& access = (axis == npu::kM ? segment.left : segment.right).panels.front();
    Feed& feed = feeds_.emplace_back(
        Feed{&access, &memory.region(access.buffer),
             axis == npu::kM ? Region("L0A", chip.buffers.l0a) : Region("L0B", chip.buffers.l0b),
             npu::block_bytes(tiling_, plan.operands, axis), l1_start});
    feed.held.resize(tiling_.depths[axis] / npu::blocks_per_load(tiling_, axis));
    l1_start += feed.block_bytes * tiling_.depths[axis];
  }
}

void Cube::begin(const OutputBlock& block, IndexRange k_range) {
  k_ = k_range;
  block_ = block;
  for (Feed& feed : feeds_) std::ranges::fill(feed.held, std::nullopt);
}

const Matrix& Cube::multiply(const OutputBlock& base) {
  accumulators_.reset(base.extent(npu::kM), base.extent(npu::kN));
  for (std::int64_t k_block = 0; !k_range_of(k_block).empty(); ++k_block) {
    for (const int axis : npu::kOperandAxes) {
      move_to_l0(axis, (base.ranges[axis].begin - block_.ranges[axis].begin) / tiling_.base_shape[axis],
                 k_block);
    }
    const IndexRange k_range = k_range_of(k_block);
    multiply_add(feeds_[npu::kM].values, feeds_[npu::kN].values,
                 {base.extent(npu::kM), base.extent(npu::kN), k_range.end - k_range.begin}, accumulator_,
                 accumulators_);
  }
  return accumulators_;
}

IndexRange Cube::rows_of(int axis, std::int64_t block) const {
  const std::int64_t begin = block_.ranges[axis].begin + block * tiling_.base_shape[axis];
  return {begin, std::min(begin + tiling_.base_shape[axis], block_.ranges[axis].end)};
}

IndexRange Cube::k_range_of(std::int64_t k_block) const {
  const std::int64_t side = tiling_.base_shape[npu::kK];
  return {k_.begin + k_block * side, std::min(k_.begin + (k_block + 1) * side, k_.end)};
}

std::int64_t Cube::find_in_l1(int axis, std::int64_t block, std::int64_t k_block) {
  Feed& feed = feeds_[axis];
  const std::int64_t step = tiling_.steps[axis];
  const std::int64_t k_step = tiling_.steps[npu::kK + axis];
  const auto offset = [&](std::int64_t buffer, std::int64_t i, std::int64_t k) {
    return feed.l1_start + ((buffer * step + i) * k_step + k) * feed.block_bytes;
  };
  const std::array<std::int64_t, 2> load = {block / step, k_block / k_step};
  std::int64_t buffer = std::find(feed.held.begin(), feed.held.end(), load) - feed.held.begin();
  if (buffer == std::ssize(feed.held)) {
    buffer = feed.loads++ % std::ssize(feed.held);
    feed.held[buffer] = load;
    l1_.vacate({offset(buffer, 0, 0), offset(buffer + 1, 0, 0)});
    for (std::int64_t i = 0; i < step; ++i) {
      for (std::int64_t k = 0; k < k_step; ++k) {
        load_block(axis, rows_of(axis, load[0] * step + i), k_range_of(load[1] * k_step + k),
                   offset(buffer, i, k));
      }
    }
  }
  return offset(buffer, block % step, k_block % k_step);
}

/// A block is kept as lines along the operand's rows. What lies past an edge is zero.
void Cube::load_block(int axis, IndexRange rows, IndexRange k_range, std::int64_t l1_offset) {
  if (rows.empty() || k_range.empty()) return;
  const Feed& feed = feeds_[axis];
  const lower::IndexMap& map = feed.access->map;
  const std::int64_t size = bytes_of(feed.access->dtype);
  std::vector<std::int64_t> row_offsets;
  for (std::int64_t row = rows.begin; row < rows.end; ++row) {
    row_offsets.push_back(map.offset + offset_of(map.batch, block_.batch) + offset_of(map.row, row));
  }
  std::byte* const block = l1_.write(l1_offset, feed.block_bytes, kTransferAlignment);
  std::memset(block, 0, feed.block_bytes);
  for (std::int64_t k = k_range.begin; k < k_range.end; ++k) {
    const std::int64_t k_offset = offset_of(map.column, k);
    std::byte* to = block + (k - k_range.begin) * tiling_.base_shape[axis] * size;
    for (const std::int64_t row_offset : row_offsets) {
      to = std::copy_n(feed.source->read((row_offset + k_offset) * size, size, size), size, to);
    }
  }
}

void Cube::move_to_l0(int axis, std::int64_t block, std::int64_t k_block) {
  Feed& feed = feeds_[axis];
  const std::byte* const in_l1 =
      l1_.read(find_in_l1(axis, block, k_block), feed.block_bytes, kTransferAlignment);
  const std::int64_t offset = feed.moves++ % tiling_.l0_buffers[axis] * feed.block_bytes;
  feed.l0.vacate({offset, offset + feed.block_bytes});
  std::byte* const in_l0 = feed.l0.write(offset, feed.block_bytes, kTransferAlignment);
  std::memcpy(in_l0, in_l1, feed.block_bytes);

  const std::int64_t rows = tiling_.base_shape[axis];
  const std::int64_t base_k = tiling_.base_shape[npu::kK];
  feed.values.reset(base_k, rows);
  widen(in_l0, feed.access->dtype, base_k * rows, feed.values.row(0), 1);
}

}  // namespace fusemm::model
