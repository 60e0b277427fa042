#include "npu/tiler.hpp"

#include <algorithm>
#include <limits>
#include <tuple>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "npu/rules.hpp"

namespace fusemm::npu {
namespace {

/// A base block with less of K than this spends more time starting multiplies than in them.
constexpr std::int64_t kEnoughKBytes = 128;
/// No buffer holds a longer side, or more base blocks.
constexpr std::int64_t kLongestSide = 2048;
constexpr std::int64_t kMostBlocksInL1 = 1024;
constexpr std::size_t kReportedSplits = 4;

/// Keeps the first of the tilings with the highest score.
template <class Score>
struct Best {
  std::optional<Tiling> tiling;
  Score score{};

  void offer(const Tiling& candidate, const Score& its_score) {
    if (tiling && its_score <= score) return;
    tiling = candidate;
    score = its_score;
  }
};

/// The rows of A and columns of B that all cores together load, if each loads its own once.
std::int64_t lines_loaded(const Tiling& split) {
  return split.shape[kM] * core_blocks(split, kN) + split.shape[kN] * core_blocks(split, kM);
}

/// Every way to cut M and N among the cores, best first.
std::vector<Tiling> ranked_splits(const Request& request) {
  const auto share = [&](int axis, std::int64_t parts) {
    return std::min(request.shape[axis], round_up(ceil_div(request.shape[axis], parts), kCubeSide));
  };
  std::vector<Tiling> splits;
  for (std::int64_t m_parts = 1; m_parts <= request.chip.cores; ++m_parts) {
    for (std::int64_t n_parts = 1; m_parts * n_parts <= request.chip.cores; ++n_parts) {
      const Tiling split{.shape = request.shape,
                         .used_cores = m_parts * n_parts,
                         .core_shape = {share(kM, m_parts), share(kN, n_parts), request.shape[kK]},
                         .bias = request.bias};
      // Otherwise fewer parts give the same blocks.
      if (core_blocks(split, kM) == m_parts && core_blocks(split, kN) == n_parts) splits.push_back(split);
    }
  }
  std::ranges::stable_sort(
      splits, {}, [](const Tiling& split) { return std::pair(-split.used_cores, lines_loaded(split)); });
  return splits;
}

std::string describe_rejection(const Tiling& split, const Tiling& chosen) {
  const double ratio = static_cast<double>(lines_loaded(split)) / static_cast<double>(lines_loaded(chosen));
  return text("{} x {} cores of {}: {}", core_blocks(split, kM), core_blocks(split, kN),
              join(split.core_shape, "x"),
              split.used_cores < chosen.used_cores ? "keeps fewer cores busy"
                                                   : text("loads {:.2f} times the bytes", ratio));
}

/// K takes whole line units in every layout, since the vendor's older releases ask for that.
std::array<std::int64_t, 3> smallest_base(const Request& request) {
  return {kCubeSide, kCubeSide, std::max(kCubeSide, line_unit(request.operands.dtype))};
}

/// Powers of two, up to the side that covers a core's whole extent.
std::vector<std::int64_t> sides_for(const Request& request, const Tiling& split, int axis) {
  if (request.base_shape) return {(*request.base_shape)[axis]};
  const std::int64_t unit = smallest_base(request)[axis];
  const std::int64_t longest = std::min(round_up(split.core_shape[axis], unit), kLongestSide);
  std::vector<std::int64_t> sides;
  for (std::int64_t side = unit; side < longest; side *= 2) sides.push_back(side);
  sides.push_back(longest);
  return sides;
}

/// With one of each block in each buffer.
Tiling with_base(Tiling tiling, const std::array<std::int64_t, 3>& base_shape) {
  tiling.base_shape = base_shape;
  tiling.steps = {1, 1, 1, 1};
  tiling.depths = {1, 1};
  tiling.l0_buffers = {1, 1, 1};
  return tiling;
}

bool fits(const Tiling& tiling, const Request& request) {
  return fits(footprint(tiling, request.operands), request.chip.buffers);
}

/// Doubles each L0 buffer that has the room.
Tiling with_double_buffers(Tiling tiling, const Request& request) {
  for (std::int64_t& count : tiling.l0_buffers) {
    count = 2;
    if (!fits(tiling, request)) count = 1;
  }
  return tiling;
}

/// Prefers, in order: loads that overlap multiplies, enough of K, and the most compute for each byte.
auto base_score(Tiling tiling, const Request& request) {
  const auto [m, n, k] = tiling.base_shape;
  tiling.depths = {2, 2};
  return std::tuple(tiling.l0_buffers[0] + tiling.l0_buffers[1], fits(tiling, request),
                    std::min(k * bytes_of(request.operands.dtype), kEnoughKBytes),
                    static_cast<double>(m * n) / static_cast<double>(m + n), n, k);
}

Tiling choose_base(const Tiling& split, const Request& request) {
  Best<decltype(base_score(split, request))> best;
  for (const std::int64_t m : sides_for(request, split, kM)) {
    for (const std::int64_t n : sides_for(request, split, kN)) {
      for (const std::int64_t k : sides_for(request, split, kK)) {
        const Tiling single = with_base(split, {m, n, k});
        if (!fits(single, request)) continue;
        const Tiling candidate = with_double_buffers(single, request);
        best.offer(candidate, base_score(candidate, request));
      }
    }
  }
  if (best.tiling) return *best.tiling;
  const Tiling least = with_base(split, request.base_shape.value_or(smallest_base(request)));
  throw InvalidArgument(text("{} base block {} of {} does not fit: {}",
                             request.base_shape ? "the" : "even the smallest", join(least.base_shape, "x"),
                             to_string(request.operands.dtype),
                             describe_overflow(footprint(least, request.operands), request.chip.buffers)));
}

/// How much of one operand comes to L1 at once, in base blocks, and how many such loads L1 holds.
struct Residency {
  std::int64_t step = 1;
  std::int64_t k_step = 1;
  std::int64_t buffers = 1;
};

std::vector<Residency> residencies_for(const Tiling& tiling, int axis) {
  const std::int64_t blocks = base_blocks(tiling, axis);
  const std::int64_t k_blocks = base_blocks(tiling, kK);
  std::vector<Residency> residencies;
  if (blocks * k_blocks <= kMostBlocksInL1) residencies.push_back({blocks, k_blocks, 1});
  for (const std::int64_t buffers : {2, 1}) {
    if (blocks > 1 && k_blocks <= kMostBlocksInL1) residencies.push_back({1, k_blocks, buffers});
    for (std::int64_t k_step = 1; k_step < std::min(k_blocks, kMostBlocksInL1); k_step *= 2) {
      residencies.push_back({1, k_step, buffers});
    }
  }
  return residencies;
}

/// Prefers, in order: no load that stalls the cube, the fewest bytes loaded, and the longest loads.
auto residency_score(const Tiling& tiling) {
  int unstalled = 0;
  std::int64_t lines = 0;
  for (const int axis : kOperandAxes) {
    const bool holds_all_k = tiling.steps[kK + axis] == base_blocks(tiling, kK);
    const bool is_whole = holds_all_k && tiling.steps[axis] == base_blocks(tiling, axis);
    const bool stays = holds_all_k && (tiling.order == TilingOrder::n_first) == (axis == kM);
    unstalled += is_whole || tiling.depths[axis] == 2 * blocks_per_load(tiling, axis) ? 1 : 0;
    lines += tiling.core_shape[axis] * (is_whole || stays ? 1 : base_blocks(tiling, 1 - axis));
  }
  const auto [shorter, longer] = std::minmax(tiling.steps[kK + kM], tiling.steps[kK + kN]);
  return std::tuple(unstalled, -lines, shorter, longer, -tiling.depths[kM] - tiling.depths[kN]);
}

Tiling choose_residency(Tiling tiling, const Request& request) {
  const std::int64_t k_blocks = base_blocks(tiling, kK);
  Best<decltype(residency_score(tiling))> best;
  for (const Residency& a : residencies_for(tiling, kM)) {
    for (const Residency& b : residencies_for(tiling, kN)) {
      // The vendor's kernels need one operand's loads along K to nest in the other's.
      if (a.k_step != b.k_step && std::max(a.k_step, b.k_step) != k_blocks) continue;
      tiling.steps = {a.step, b.step, a.k_step, b.k_step};
      tiling.depths = {a.step * a.k_step * a.buffers, b.step * b.k_step * b.buffers};
      if (!fits(tiling, request)) continue;
      for (const TilingOrder order : {TilingOrder::m_first, TilingOrder::n_first}) {
        tiling.order = order;
        best.offer(tiling, residency_score(tiling));
      }
    }
  }
  return best.tiling.value();  // One block of each fits: choose_base() saw to that.
}

void restrict_to(std::int64_t& available, std::optional<std::int64_t> wanted, std::string_view name,
                 const Chip& chip) {
  if (!wanted) return;
  if (*wanted < 1 || *wanted > available) {
    throw InvalidArgument(
        text("{} is {}: on {} it must be from 1 to {}", name, *wanted, chip.name, available));
  }
  available = *wanted;
}

}  // namespace

TilingChoice choose(const Request& request) {
  check_cube_type(request.operands.dtype);
  if (std::ranges::max(request.shape) > std::numeric_limits<std::int32_t>::max()) {
    throw Unsupported(text("a tiling's sizes are 32-bit, but these are {}", join(request.shape, " x ")));
  }
  if (request.base_shape && (*request.base_shape)[kK] % k_unit(request.operands) != 0) {
    throw InvalidArgument("in base_shape, " +
                          describe_misalignment((*request.base_shape)[kK], request.operands));
  }
  const std::vector<Tiling> splits = ranked_splits(request);
  TilingChoice choice{choose_residency(choose_base(splits[0], request), request)};
  for (std::size_t rank = 1; rank < std::min(splits.size(), 1 + kReportedSplits); ++rank) {
    choice.rejections.push_back(describe_rejection(splits[rank], splits[0]));
  }
  return choice;
}

}  // namespace fusemm::npu

namespace fusemm {

Tiling tiling(std::int64_t m, std::int64_t n, std::int64_t k, std::string_view platform,
              const TilingOptions& options) {
  find_name("NPU platform", platform, npu::kNpuPlatforms);
  if (std::min({m, n, k}) < 1) {
    throw InvalidArgument(text("m, n and k are {}, {} and {}: each must be at least 1", m, n, k));
  }
  if (options.base_shape) npu::check_base_shape(*options.base_shape);
  npu::Chip chip = npu::find_chip(platform).value();
  npu::restrict_to(chip.cores, options.cores, "cores", chip);
  npu::restrict_to(chip.buffers.l1, options.l1_bytes, "l1_bytes, the budget of L1,", chip);
  npu::restrict_to(chip.buffers.l0a, options.l0a_bytes, "l0a_bytes, the budget of L0A,", chip);
  npu::restrict_to(chip.buffers.l0b, options.l0b_bytes, "l0b_bytes, the budget of L0B,", chip);
  npu::restrict_to(chip.buffers.l0c, options.l0c_bytes, "l0c_bytes, the budget of L0C,", chip);
  const npu::OperandLayout operands{options.dtype, options.trans_a, options.trans_b};
  return npu::choose({{m, n, k}, chip, operands, options.bias, options.base_shape}).tiling;
}

}  // namespace fusemm
