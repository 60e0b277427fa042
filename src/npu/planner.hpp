// From a problem and an NPU to a tiling for each product.
#pragma once

#include <optional>
#include <vector>

#include "fusemm/options.hpp"
#include "fusemm/plan.hpp"
#include "lower/problem.hpp"
#include "lower/step.hpp"
#include "npu/tiler.hpp"

namespace fusemm::npu {

/// A step's sizes differ from its tiling's where the function slices a product or folds batches into its
/// rows. The tiling is then clipped or repeated.
struct CubePlan {
  OperandLayout operands;
  TilingChoice choice;
};

struct NpuPlan {
  Chip chip;
  lower::Pipeline pipeline;
  std::vector<std::optional<CubePlan>> steps;  ///< Nothing for a step with no product.
};

/// Throws InvalidArgument if options.config holds a tiling for other sizes, and Unsupported for options or
/// types that the chip cannot serve.
NpuPlan make_plan(const lower::Problem& problem, const Options& options, const Chip& chip);

Plan describe(const NpuPlan& plan, const ir::Graph& graph);

}  // namespace fusemm::npu
