// The planner: list the candidates, derive a schedule from each or reject it, and take the cheapest.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "cpu/machine.hpp"
#include "fusemm/options.hpp"
#include "lower/step.hpp"
#include "target/kernel.hpp"

namespace fusemm::cpu {

/// This many streamed lines are whole chunks once they are transposed into columns. Twice as many are whole
/// panels of any micro-kernel.
inline constexpr std::int64_t kLineGroup = 48;

/// Whether the planner may sum in the order that is fastest, or only in that of sum_order.hpp.
enum class SumOrder : std::uint8_t { any, fixed };

inline SumOrder sum_order(const Options& options) {
  return options.batch_invariant ? SumOrder::fixed : SumOrder::any;
}

/// A block of one operand is resident: it stays in the L2 cache while the other is streamed past it, a few
/// lines at a time. The right operand is the resident one, unless the operands are swapped.
struct Schedule {
  enum class Loop : std::uint8_t {
    none,     ///< The step has no product.
    naive,    ///< One sum at a time.
    coded,    ///< Vectors run along K, and codes are decoded in registers.
    blocked,  ///< Around a micro-kernel.
  };

  Loop loop = Loop::none;
  const simd::MicroKernel* kernel = nullptr;
  SumOrder order = SumOrder::any;
  Config config;  ///< The free choices, from which the rest follows.
  std::int64_t tile_rows = 1;
  std::int64_t tile_columns = 1;
  std::int64_t group_rows = 1;  ///< With groups of rows: how many of a tile's are multiplied together.
  std::int64_t block_k = 1;
  std::int64_t splits = 1;
  bool swapped = false;
  bool packs_streamed = false;
  bool packs_resident = false;
  bool keeps_resident = false;  ///< K is one block, so consecutive tiles can share a resident block.
  int threads = 1;
  /// Into how many shares the batches, the tiles down and the tiles across are cut. A task takes one of each.
  std::array<std::int64_t, 3> shares = {1, 1, 1};

  [[nodiscard]] std::int64_t tasks() const { return shares[0] * shares[1] * shares[2]; }
  [[nodiscard]] std::int64_t streamed_lines() const { return swapped ? tile_columns : tile_rows; }
  [[nodiscard]] std::int64_t resident_lines() const { return swapped ? tile_rows : tile_columns; }
};

using target::Rejection;

/// The step with the most multiply-adds, or null if none has a product.
const lower::Step* largest_product(const lower::Pipeline& pipeline);

/// Complete configurations for a step with a product, all of which agree with `pinned`. Never empty.
std::vector<Config> list_candidates(const lower::Step& step, const Machine& machine, const Config& pinned,
                                    SumOrder order);

struct EstimatedSchedule {
  Schedule schedule;
  double cycles = 0;
};

/// The config with the cheapest of the micro-kernels that can run it.
std::variant<EstimatedSchedule, Rejection> derive(const lower::Step& step, const Machine& machine,
                                                  const Config& config, SumOrder order);

struct ScheduleChoice {
  Schedule schedule;
  std::vector<std::string> rejections;  ///< The distinct reasons.
};

/// The cheapest schedule for any step. Throws Unsupported if the pinned fields leave none.
ScheduleChoice choose(const lower::Step& step, const Machine& machine, const Config& pinned, SumOrder order,
                      bool naive);

/// For Loop::coded: the tile, and the coded side, which is the left one if it is swapped. Nothing, if the
/// step is not of this kind, or if any blocking or the order is pinned.
std::optional<Schedule> coded_schedule(const lower::Step& step, const Machine& machine, const Config& pinned,
                                       SumOrder order);

// The cost model counts cycles of a core that does one vector multiply-add in each.

/// Roughly what one thread needs under the best schedule.
double least_cycles(const lower::Step& step, const Machine& machine);

/// From the least cycles of its steps, at a nominal clock.
target::CallEstimate estimate_of(const lower::Pipeline& pipeline, const Machine& machine);

/// From start to end, for a Loop::blocked schedule whose tasks have been shared out.
double estimate(const lower::Step& step, const Machine& machine, const Schedule& schedule);

}  // namespace fusemm::cpu
