#include "gpu/plan/derive.hpp"

#include <utility>

#include "gpu/plan/cost.hpp"
#include "gpu/plan/fitting.hpp"
#include "gpu/plan/invariance.hpp"
#include "gpu/plan/pack.hpp"
#include "gpu/plan/ports.hpp"
#include "gpu/plan/program_analysis.hpp"
#include "gpu/plan/reduction_ports.hpp"
#include "gpu/plan/schedule.hpp"
#include "gpu/plan/separate_split.hpp"
#include "gpu/plan/skew.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

Launch make_launch(Work work, const MainLoop& loop, Config& config, tile::Split split,
                   const Setting& setting) {
  constexpr int kLongestUnrolledProgram = 6000;
  constexpr int kMostParameterBytes = 32'764;
  Launch launch{
      .work = std::make_shared<const Work>(std::move(work)), .loop = &loop, .shape = {.split = split}};
  loop.fit(launch, config, setting);
  tile::Shape& shape = launch.shape;
  const int elements = shape.map.rows.per_thread() * shape.map.columns.per_thread();
  shape.unrolled = shape.map.columns.blocks == 1 ||
                   elements * program_weight(launch.work->step) <= kLongestUnrolledProgram;
  add_common_ports(launch);
  add_schedule(launch, config, setting);
  add_reduction_ports(launch, setting);
  require(
      launch.tables.layout().bytes + launch.folds.size() * sizeof(tile::FoldParams) <= kMostParameterBytes,
      "one kernel cannot be given that many tensors");
  return launch;
}

Launch launch_without_choices(Work work, const MainLoop& loop, const Setting& setting) {
  Config config{.split_k = 1, .stream_k = false};
  return make_launch(std::move(work), loop, config, tile::Split::none, setting);
}

/// Whether to transpose a step without a product. Lanes run along the columns, so the memory of its first
/// output, or else of its largest input, should too.
bool runs_down_rows(const lower::Step& step) {
  if (lower::reduces_in_program(step) || lower::selects(step)) return false;
  if (!step.stores.empty()) return is_transposed(step.stores.front().target.map);
  const auto largest =
      std::max_element(step.loads.begin(), step.loads.end(),
                       [](const auto& a, const auto& b) { return distinct_bytes(a) < distinct_bytes(b); });
  return largest != step.loads.end() && is_transposed(largest->map);
}

Launch pointwise_launch(Work work, const Setting& setting) {
  const bool keeps_axes = setting.is_batch_invariant && !work.step.reductions.empty();
  if (!keeps_axes && !transposes_bytes(work) && runs_down_rows(work.step))
    work.step = lower::transposed(std::move(work.step));
  return launch_without_choices(std::move(work), kPointwiseLoop, setting);
}

/// In a fix-up one block adds all the parts of a tile. Past a few parts, a second kernel is faster.
tile::Split split_of(const Work& work, const Config& config) {
  constexpr std::int64_t kLargestFixUpBytes = 256 << 10;
  if (*config.split_in_cluster) {
    require(*config.split_k > 1 && *config.split_k <= tile::ClusterSlots::kMostParts,
            "a split inside a cluster has 2 to {} parts", tile::ClusterSlots::kMostParts);
    return tile::Split::cluster;
  }
  if (*config.split_k == 1) return *config.stream_k ? tile::Split::fix_up : tile::Split::none;
  const double bytes = static_cast<double>(bytes_of(work.accumulator) * *config.split_k) * (*config.tile)[0] *
                       (*config.tile)[1];
  const bool is_small = bytes <= kLargestFixUpBytes || lower::reduces_in_program(work.step);
  return is_small ? tile::Split::fix_up : tile::Split::separate;
}

/// Packs that side's operand in the segments that need it. If none does, the pack was pinned, and all get
/// one.
void add_packs(Work& work, bool is_left, const MainLoop& loop, const Setting& setting,
               std::vector<Launch>& launches) {
  const std::int64_t rows = is_left ? work.step.rows : work.step.columns;
  const bool is_selective = wants_pack(work, is_left, loop, setting);
  for (lower::Segment& segment : work.step.product->segments) {
    lower::Operand& operand = is_left ? segment.left : segment.right;
    require(!is_decoded(operand), "codes are not packed");
    if (is_selective && !loop.wants_pack(operand, rows, work.ragged(is_left), setting.memory)) continue;
    launches.push_back(pointwise_launch(
        pack(operand.panels, rows, segment.k, work.ragged(is_left), setting.memory), setting));
  }
}

/// The edges of a skewed product are so narrow that one small tile serves.
Launch edges_launch(Work edges, const Config& body, const Setting& setting) {
  Config config{.mainloop = body.mainloop,
                .tile = std::array{64, 64, (*body.tile)[2]},
                .cluster = std::array{1, 1},
                .split_k = 1,
                .stream_k = false,
                .pingpong = false};
  return make_launch(std::move(edges), main_loop(*body.mainloop), config, tile::Split::none, setting);
}

StepPlan with_scratch_and_estimate(StepPlan plan, const Setting& setting) {
  plan.scratch_bytes = setting.memory.scratch_bytes();
  for (const Launch& launch : plan.launches)
    plan.estimate_ns += estimate_ns(launch, setting.gpu, setting.sms());
  return plan;
}

}  // namespace

Config with_axes_swapped(Config config) {
  if (config.tile) std::swap((*config.tile)[0], (*config.tile)[1]);
  if (config.warps) std::swap((*config.warps)[0], (*config.warps)[1]);
  if (config.cluster) std::swap((*config.cluster)[0], (*config.cluster)[1]);
  return config;
}

bool wants_pack(const Work& work, bool is_left, const MainLoop& loop, const Setting& setting) {
  if (loop.wants_pack == nullptr || !allows_tensor_cores(work, setting)) return false;
  return std::ranges::any_of(work.segments(), [&](const lower::Segment& segment) {
    const lower::Operand& operand = is_left ? segment.left : segment.right;
    return !is_decoded(operand) && loop.wants_pack(operand, is_left ? work.step.rows : work.step.columns,
                                                   work.ragged(is_left), setting.memory);
  });
}

StepPlan derive_product(const Work& work, const Config& config, const Setting& setting) {
  const lower::Step& step = work.step;
  const bool swaps = *config.swap_operands;
  require(!swaps || !(lower::reduces_in_program(step) || lower::selects(step)),
          "a program that reduces rows keeps its operands' order");
  require(!step.product->groups || (*config.split_k == 1 && !*config.stream_k),
          "the tiles of groups keep their K whole");

  if (setting.is_batch_invariant) require_invariant_order(work, config);
  StepPlan plan;
  Work product = work;
  const MainLoop& loop = main_loop(*config.mainloop);
  if (*config.pack_a) add_packs(product, true, loop, setting, plan.launches);
  if (*config.pack_b) add_packs(product, false, loop, setting, plan.launches);

  const tile::Split split = split_of(work, config);
  std::optional<Work> edges;
  if (*config.skew > 1) {
    require(loop.uses_tma && !swaps && split == tile::Split::none,
            "skew is for wgmma, with the operands in their order and K whole");
    Skewed parts = skewed(product, *config.skew);
    product = std::move(parts.body);
    edges = std::move(parts.edges);
  }
  std::optional<Work> total;
  if (split == tile::Split::separate) {
    SeparateSplit separate = split_separately(product, *config.split_k, setting.memory);
    product = std::move(separate.parts);
    total = std::move(separate.total);
  }
  plan.config = swaps ? with_axes_swapped(config) : config;
  if (swaps) product.step = lower::transposed(std::move(product.step));
  product.is_swapped = swaps;
  plan.launches.push_back(make_launch(std::move(product), loop, plan.config, split, setting));
  if (swaps) plan.config = with_axes_swapped(plan.config);

  if (edges) plan.launches.push_back(edges_launch(std::move(*edges), config, setting));
  if (total) plan.launches.push_back(launch_without_choices(std::move(*total), kSumOfPartsLoop, setting));
  return with_scratch_and_estimate(std::move(plan), setting);
}

StepPlan derive_naive(const Work& work, const Setting& setting) {
  return with_scratch_and_estimate({.launches = {launch_without_choices(work, kNaiveLoop, setting)}},
                                   setting);
}

StepPlan derive_prologue(Work work, const Launch& host, int shared_bytes, const Setting& setting) {
  work.prologue_warps = host.threads / tile::kWarpSize;
  Launch launch = launch_without_choices(std::move(work), kPointwiseLoop, setting);
  launch.grid.schedule.workers = host.cluster_blocks();
  launch.shape.persists = true;
  launch.totals_offset = static_cast<int>(round_up(shared_bytes, lower::kMaxAlignment));
  launch.shared_bytes += launch.totals_offset;
  require_shared_memory(launch.shared_bytes, setting.gpu);
  const double estimate = estimate_ns(launch, setting.gpu, setting.sms());
  return {.launches = {std::move(launch)}, .estimate_ns = estimate};
}

StepPlan derive_pointwise(const Work& work, const Setting& setting) {
  if (const auto& inversion = work.step.inversion) {
    Launch launch{.work = std::make_shared<const Work>(work),
                  .loop = inversion->members ? &kListsLoop : &kWinnersLoop};
    Config none;
    launch.loop->fit(launch, none, setting);
    return with_scratch_and_estimate({.launches = {std::move(launch)}}, setting);
  }
  return with_scratch_and_estimate({.launches = {pointwise_launch(work, setting)}}, setting);
}

}  // namespace fusemm::gpu
