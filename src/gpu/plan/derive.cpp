#include "gpu/plan/derive.hpp"

#include <utility>

#include "gpu/plan/cost.hpp"
#include "gpu/plan/ports.hpp"
#include "gpu/plan/rejection.hpp"
#include "gpu/plan/schedule.hpp"
#include "gpu/plan/skew.hpp"
#include "gpu/plan/tensors.hpp"
#include "gpu/plan/work.hpp"

namespace fusemm::gpu {
namespace {

Launch start_launch(Work work, Loop loop) {
  return {.work = std::make_shared<const Work>(std::move(work)), .loop = loop};
}

Launch finish_launch(Launch launch, Config& config, const Setting& setting) {
  constexpr int kLongestUnrolledProgram = 6000;
  constexpr int kMostParameterBytes = 32'764;
  tile::Shape& shape = launch.shape;
  const int elements = shape.map.rows.per_thread() * shape.map.columns.per_thread();
  shape.unrolled = shape.map.columns.blocks == 1 ||
                   elements * program_weight(launch.work->step) <= kLongestUnrolledProgram;
  add_common_ports(launch, setting.memory);
  add_schedule(launch, config, setting);
  require(launch.tables.layout().bytes + launch.folds.size() * sizeof(tile::Fold) <= kMostParameterBytes,
          "one kernel cannot be given that many tensors");
  return launch;
}

Launch finish_unsplit_launch(Launch launch, const Setting& setting) {
  Config config{.split_k = 1, .stream_k = false};
  return finish_launch(std::move(launch), config, setting);
}

/// Lanes run along the columns, so the first full tensor should too.
bool runs_down_rows(const lower::Step& step) {
  if (lower::reduces_in_program(step)) return false;
  if (!step.stores.empty()) return is_transposed(step.stores.front().target.map);
  const auto largest =
      std::max_element(step.loads.begin(), step.loads.end(),
                       [](const auto& a, const auto& b) { return distinct_bytes(a) < distinct_bytes(b); });
  return largest != step.loads.end() && is_transposed(largest->map);
}

Launch pointwise_launch(Work work, const Setting& setting) {
  if (runs_down_rows(work.step)) work = swapped(std::move(work));
  Launch launch = start_launch(std::move(work), Loop::pointwise);
  fit_pointwise(launch, setting);
  return finish_unsplit_launch(std::move(launch), setting);
}

/// One block adds a fix-up's parts alone, which soon takes longer than a second kernel.
tile::Split split_of(const Work& work, const Config& config) {
  constexpr std::int64_t kLargestFixUpBytes = 256 << 10;
  if (*config.split_k == 1) return *config.stream_k ? tile::Split::fix_up : tile::Split::none;
  const double bytes = static_cast<double>(bytes_of(work.accumulator) * *config.split_k) * (*config.tile)[0] *
                       (*config.tile)[1];
  const bool is_small = bytes <= kLargestFixUpBytes || lower::reduces_in_program(work.step);
  return is_small ? tile::Split::fix_up : tile::Split::separate;
}

Launch product_launch(Work work, Config& config, tile::Split split, const Setting& setting) {
  Launch launch = start_launch(std::move(work), Loop::wgmma);
  switch (*config.mainloop) {
    case Mainloop::wgmma: fit_wgmma(launch, config, setting); break;
    case Mainloop::mma:
      launch.loop = Loop::mma;
      fit_mma(launch, config, setting);
      break;
    case Mainloop::simt:
      launch.loop = Loop::simt;
      fit_simt(launch, config, setting);
      break;
    case Mainloop::gemv:
      launch.loop = Loop::gemv;
      fit_gemv(launch, config, setting);
      break;
    case Mainloop::simd: throw Rejection{"simd is the CPU's main loop"};
  }
  launch.shape.split = split;
  return finish_launch(std::move(launch), config, setting);
}

/// The edges of a skewed product are so narrow that one small tile serves.
Launch edges_launch(Work edges, const Config& body, const Setting& setting) {
  Config config{.mainloop = Mainloop::wgmma,
                .tile = std::array{64, 64, (*body.tile)[2]},
                .cluster = std::array{1, 1},
                .split_k = 1,
                .stream_k = false,
                .pingpong = false};
  return product_launch(std::move(edges), config, tile::Split::none, setting);
}

StepPlan completed(StepPlan plan, const Setting& setting) {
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

StepPlan derive_product(const Work& work, const Config& config, const Setting& setting) {
  const lower::Step& step = work.step;
  const bool swaps = *config.swap_operands;
  require(!swaps || !lower::reduces_in_program(step),
          "a program that reduces rows keeps its operands' order");
  StepPlan plan;
  Work product = work;
  for (const bool is_left : {true, false}) {
    if (!*(is_left ? config.pack_a : config.pack_b)) continue;
    require(!(is_left ? work.left_codes : work.right_codes).is_decoded(), "codes are not packed");
    Work copy = pack(is_left ? product.left : product.right, is_left ? step.rows : step.columns, work.depth,
                     setting.memory);
    plan.launches.push_back(pointwise_launch(std::move(copy), setting));
  }

  const tile::Split split = split_of(work, config);
  std::optional<Work> edges;
  if (*config.skew > 1) {
    require(config.mainloop == Mainloop::wgmma && !swaps && split == tile::Split::none,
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
  if (swaps) product = swapped(std::move(product));
  plan.launches.push_back(product_launch(std::move(product), plan.config, split, setting));
  if (swaps) plan.config = with_axes_swapped(plan.config);

  if (edges) plan.launches.push_back(edges_launch(std::move(*edges), config, setting));
  if (total) {
    Launch launch = start_launch(std::move(*total), Loop::sum_of_parts);
    fit_sum_of_parts(launch, setting);
    plan.launches.push_back(finish_unsplit_launch(std::move(launch), setting));
  }
  return completed(std::move(plan), setting);
}

StepPlan derive_naive(const Work& work, const Setting& setting) {
  Launch launch = start_launch(work, Loop::naive);
  fit_naive(launch, setting);
  return completed({.launches = {finish_unsplit_launch(std::move(launch), setting)}}, setting);
}

StepPlan derive_pointwise(const Work& work, const Setting& setting) {
  return completed({.launches = {pointwise_launch(work, setting)}}, setting);
}

}  // namespace fusemm::gpu
