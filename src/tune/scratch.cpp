#include "tune/scratch.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "tune/footprint.hpp"

namespace fusemm::tune {
namespace {

constexpr std::size_t kWindowBytes = 128 << 10;
constexpr std::size_t kWindows = 64;
constexpr std::int64_t kMostGapBytes = std::int64_t{1} << 30;

/// A few roundings to the type. For the wide ones, a long sum's error is larger, and so is TF32's.
double tolerance_of(DType dtype) {
  switch (dtype) {
    case DType::e4m3:
    case DType::e5m2: return 0.25;
    case DType::bf16: return 0x1p-5;
    case DType::f16:
    case DType::f32: return 0x1p-7;
    case DType::f64: return 0x1p-30;
    default: return 0;
  }
}

/// The tolerance of the narrowest type that a value passes through after a product or a reduction.
double tolerance_of(const ir::Graph& graph) {
  double tolerance = 0;
  std::vector<bool> follows_sum;
  for (const ir::Node& node : graph.nodes) {
    const ir::OpInfo& op = ir::info(node.op);
    const bool follows = op.kind == ir::OpKind::product || op.kind == ir::OpKind::reduction ||
                         std::any_of(node.operands.begin(), node.operands.begin() + op.operands,
                                     [&](ir::NodeId operand) { return follows_sum[operand]; });
    follows_sum.push_back(follows);
    if (follows) tolerance = std::max(tolerance, tolerance_of(node.dtype));
  }
  return tolerance;
}

/// Whether the graph has a discontinuity, such as a comparison or a floor. The last bit of a sum can then
/// change a result by any amount.
bool has_jumps(const ir::Graph& graph) {
  return std::any_of(graph.nodes.begin(), graph.nodes.end(), [&](const ir::Node& node) {
    const bool reads_real =
        ir::info(node.op).operands > 0 && is_floating(graph.nodes[node.operands[0]].dtype);
    return reads_real && (!is_floating(node.dtype) || node.op == ir::Op::floor || node.op == ir::Op::round);
  });
}

double real_at(const char* address, DType dtype) {
  const Element element = load_element(address, dtype);
  return is_floating(dtype) ? element.real : static_cast<double>(element.integer);
}

/// Where terms cancel, the error is that of the terms, which are about as large as the other elements.
double typical_magnitude(std::span<const char> bytes, DType dtype) {
  const std::size_t size = bytes_of(dtype);
  const std::size_t step = (bytes.size() / size / 4096 | 1) * size;
  double sum = 0;
  double count = 0;
  for (std::size_t at = 0; at < bytes.size(); at += step) {
    const double value = real_at(&bytes[at], dtype);
    if (!std::isfinite(value)) continue;
    sum += std::abs(value);
    ++count;
  }
  return sum / std::max(count, 1.0);
}

std::size_t count_differences(std::span<const char> trusted, std::span<const char> found, DType dtype,
                              double tolerance) {
  constexpr std::size_t kRunBytes = 64;
  const std::size_t size = bytes_of(dtype);
  const double magnitude = typical_magnitude(trusted, dtype);
  std::size_t count = 0;
  for (std::size_t run = 0; run < trusted.size(); run += kRunBytes) {
    const std::size_t end = std::min(run + kRunBytes, trusted.size());
    if (std::memcmp(&trusted[run], &found[run], end - run) == 0) continue;
    for (std::size_t at = run; at < end; at += size) {
      const double wanted = real_at(&trusted[at], dtype);
      const double value = real_at(&found[at], dtype);
      const bool is_same = value == wanted || (std::isnan(value) && std::isnan(wanted));
      const bool is_near =
          std::isfinite(wanted) && std::abs(value - wanted) <= tolerance * (std::abs(wanted) + magnitude);
      if (!is_same && !is_near) ++count;
    }
  }
  return count;
}

}  // namespace

ScratchResults::ScratchResults(Rig& rig, const lower::Problem& problem, std::span<void* const> arguments)
    : rig_(rig), tolerance_(tolerance_of(problem.graph)), has_jumps_(has_jumps(problem.graph)) {
  for (std::size_t index = 0; index < problem.results.size(); ++index) {
    const ir::Node& node = problem.graph.nodes[problem.graph.results[index]];
    const Footprint footprint(node, problem.results[index]);
    if (footprint.span() > 4 * footprint.dense + kMostGapBytes) throw std::bad_alloc();
    const auto bytes =
        static_cast<std::size_t>(footprint.origin + std::max(footprint.above, bytes_of(node.dtype)));
    blocks_.push_back({rig.allocate(bytes), bytes, node.dtype});
    if (const std::optional<int> updated = problem.results[index].updates; updated && footprint.dense > 0)
      blocks_.back().updated = {static_cast<const char*>(arguments[*updated]) - footprint.below,
                                static_cast<std::size_t>(footprint.span())};
    addresses_.push_back(static_cast<char*>(blocks_.back().memory.get()) + footprint.origin);
  }
}

void ScratchResults::poison() {
  for (const auto& [memory, bytes, dtype, updated] : blocks_) {
    rig_.fill(memory.get(), bytes, 0xff);
    if (!updated.empty())
      rig_.copy(static_cast<char*>(memory.get()) + bytes - updated.size(), updated.data(), updated.size());
  }
}

ScratchResults::Sample ScratchResults::sample() {
  Sample sample;
  for (const Allocation& block : blocks_) {
    const char* const start = static_cast<const char*>(block.memory.get());
    std::vector<char>& bytes = sample.emplace_back(std::min(block.bytes, kWindows * kWindowBytes));
    if (bytes.size() == block.bytes) {
      rig_.copy(bytes.data(), start, bytes.size());
      continue;
    }
    const std::size_t size = bytes_of(block.dtype);
    for (std::size_t window = 0; window < kWindows; ++window) {
      const std::size_t offset = (block.bytes - kWindowBytes) / size * window / (kWindows - 1) * size;
      rig_.copy(&bytes[window * kWindowBytes], start + offset, kWindowBytes);
    }
  }
  return sample;
}

std::optional<std::string> ScratchResults::difference(const Sample& trusted, const Sample& found) const {
  for (std::size_t index = 0; index < blocks_.size(); ++index) {
    const DType dtype = blocks_[index].dtype;
    const std::size_t elements = trusted[index].size() / bytes_of(dtype);
    const std::size_t count =
        count_differences(trusted[index], found[index], dtype, is_floating(dtype) ? tolerance_ : 0);
    if (count > (has_jumps_ ? elements / 100 : 0)) {
      return text("result {} is wrong in {} of the {} places checked", index, count, elements);
    }
  }
  return std::nullopt;
}

}  // namespace fusemm::tune
