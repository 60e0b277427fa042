// One cube core of an NPU. Operands move from global memory to L1 a step at a time, and on to L0A and L0B a
// base block at a time. Accumulators build up in L0C.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "npu/planner.hpp"
#include "target/model/dense.hpp"
#include "target/model/memory.hpp"

namespace fusemm::model {

/// Some rows and columns of one batch of a step.
struct OutputBlock {
  std::int64_t batch = 0;
  std::array<IndexRange, 2> ranges;

  [[nodiscard]] std::int64_t extent(int axis) const { return ranges[axis].end - ranges[axis].begin; }
};

class Cube {
 public:
  /// Fails if the tiling does not fit the chip's buffers.
  Cube(const npu::Chip& chip, const npu::CubePlan& plan, const lower::Product& product, GlobalMemory& memory);

  /// Starts on a core's block, with nothing in L1, to multiply this much of K.
  void begin(const OutputBlock& block, IndexRange k_range);
  /// The accumulators of one base block of it.
  const Matrix& multiply(const OutputBlock& base);
  [[nodiscard]] DType accumulator() const { return accumulator_; }

 private:
  /// One operand's way to the multiplier.
  struct Feed {
    const lower::Access* access = nullptr;
    Region* source = nullptr;
    Region l0;
    std::int64_t block_bytes = 0;
    std::int64_t l1_start = 0;
    /// For each of its buffers in L1, which load it holds: counted along the operand's rows, and along K.
    std::vector<std::optional<std::array<std::int64_t, 2>>> held;
    std::int64_t loads = 0;
    std::int64_t moves = 0;
    Matrix values;
  };

  [[nodiscard]] IndexRange rows_of(int axis, std::int64_t block) const;
  [[nodiscard]] IndexRange k_range_of(std::int64_t k_block) const;
  /// Where L1 holds a base block, after loading it if it must.
  std::int64_t find_in_l1(int axis, std::int64_t block, std::int64_t k_block);
  void load_block(int axis, IndexRange rows, IndexRange k_range, std::int64_t l1_offset);
  void move_to_l0(int axis, std::int64_t block, std::int64_t k_block);

  const Tiling& tiling_;
  IndexRange k_;
  DType accumulator_;
  Region l1_;
  std::vector<Feed> feeds_;
  OutputBlock block_;
  Matrix accumulators_;
};

}  // namespace fusemm::model
