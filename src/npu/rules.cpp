#include "npu/rules.hpp"

#include <algorithm>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::npu {
namespace {

/// On the chip, the lines of a block are padded to this many bytes.
constexpr std::int64_t kLineUnitBytes = 32;
/// The vendor's fields are 32-bit.
constexpr std::int64_t kMaxSize = std::numeric_limits<std::int32_t>::max();
/// More than any buffer holds, and little enough that a footprint cannot overflow.
constexpr std::int64_t kMaxCount = 1 << 19;

constexpr std::pair<std::string_view, std::int64_t CubeBuffers::*> kBufferNames[] = {
    {"L0A", &CubeBuffers::l0a},
    {"L0B", &CubeBuffers::l0b},
    {"L0C", &CubeBuffers::l0c},
    {"the bias table", &CubeBuffers::bias_table},
    {"L1", &CubeBuffers::l1}};

void check_range(std::string_view name, std::span<const std::int64_t> values, std::int64_t most) {
  if (std::ranges::all_of(values, [&](std::int64_t value) { return value >= 1 && value <= most; })) return;
  throw InvalidArgument(text("tiling {} is ({}): each must be from 1 to {}", name, join(values, ", "), most));
}

void check_loads(const Tiling& tiling, int axis) {
  const char operand = axis == kM ? 'A' : 'B';
  const std::int64_t blocks = blocks_per_load(tiling, axis);
  if (tiling.depths[axis] != blocks && tiling.depths[axis] != 2 * blocks) {
    throw InvalidArgument(text("tiling depth of {} is {}: it must be its steps, {} x {}, times 1 or 2",
                               operand, tiling.depths[axis], tiling.steps[axis], tiling.steps[kK + axis]));
  }
}

}  // namespace

std::int64_t block_bytes(const Tiling& tiling, const OperandLayout& operands, int axis) {
  const bool lines_run_along_k = axis == kM ? !operands.trans_a : operands.trans_b;
  const std::int64_t length = tiling.base_shape[lines_run_along_k ? kK : axis];
  const std::int64_t lines = tiling.base_shape[lines_run_along_k ? axis : kK];
  return lines * round_up(length * bytes_of(operands.dtype), kLineUnitBytes);
}

std::int64_t line_unit(DType dtype) { return kLineUnitBytes / bytes_of(dtype); }

std::int64_t k_unit(const OperandLayout& operands) {
  const bool all_lines_run_along_k = !operands.trans_a && operands.trans_b;
  return all_lines_run_along_k ? std::max(kCubeSide, line_unit(operands.dtype)) : kCubeSide;
}

std::string describe_misalignment(std::int64_t base_k, const OperandLayout& operands) {
  return text("baseK is {}, but for {} stored as [{}] and [{}] it must be a multiple of {}", base_k,
              to_string(operands.dtype), operands.trans_a ? "k, m" : "m, k",
              operands.trans_b ? "n, k" : "k, n", k_unit(operands));
}

CubeBuffers footprint(const Tiling& tiling, const OperandLayout& operands) {
  const std::int64_t a = block_bytes(tiling, operands, kM);
  const std::int64_t b = block_bytes(tiling, operands, kN);
  const std::int64_t bias = tiling.bias ? tiling.base_shape[kN] * kAccumulatorBytes : 0;
  return {.l1 = a * tiling.depths[kM] + b * tiling.depths[kN] + bias,
          .l0a = a * tiling.l0_buffers[0],
          .l0b = b * tiling.l0_buffers[1],
          .l0c = tiling.base_shape[kM] * tiling.base_shape[kN] * kAccumulatorBytes * tiling.l0_buffers[2],
          .bias_table = bias};
}

bool fits(const CubeBuffers& needed, const CubeBuffers& available) {
  return std::ranges::all_of(
      kBufferNames, [&](const auto& buffer) { return needed.*buffer.second <= available.*buffer.second; });
}

std::string describe_overflow(const CubeBuffers& needed, const CubeBuffers& available) {
  std::vector<std::string> overflows;
  for (const auto& [name, member] : kBufferNames) {
    if (needed.*member <= available.*member) continue;
    overflows.push_back(
        text("{} overflows: it needs {} bytes and has {}", name, needed.*member, available.*member));
  }
  return join(overflows, "; ");
}

void check_base_shape(const std::array<std::int64_t, 3>& base_shape) {
  check_range("base_shape", base_shape, kMaxCount);
  if (std::ranges::all_of(base_shape, [](std::int64_t side) { return side % kCubeSide == 0; })) return;
  throw InvalidArgument(
      text("tiling base_shape is ({}): each must be a multiple of {}", join(base_shape, ", "), kCubeSide));
}

void check_record(const Tiling& tiling) {
  check_range("shape", tiling.shape, kMaxSize);
  check_range("core_shape", tiling.core_shape, kMaxSize);
  check_base_shape(tiling.base_shape);
  check_range("steps", tiling.steps, kMaxCount);
  check_range("depths", tiling.depths, kMaxCount);
  check_range("l0_buffers", tiling.l0_buffers, 2);
  if (tiling.core_shape[kK] != tiling.shape[kK]) {
    throw InvalidArgument(text("tiling gives a core {} of K = {}: each core must take all of K",
                               tiling.core_shape[kK], tiling.shape[kK]));
  }
  const std::int64_t blocks = core_blocks(tiling, kM) * core_blocks(tiling, kN);
  if (tiling.used_cores < blocks) {
    throw InvalidArgument(
        text("tiling uses {} cores, but core_shape ({}) cuts ({}) into {} blocks: each needs a core",
             tiling.used_cores, join(tiling.core_shape, ", "), join(tiling.shape, ", "), blocks));
  }
  for (const int axis : kOperandAxes) check_loads(tiling, axis);
}

}  // namespace fusemm::npu
