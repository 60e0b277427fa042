#include "npu/planner.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "lower/lower.hpp"
#include "npu/rules.hpp"

namespace fusemm::npu {
namespace {

using Mnk = std::array<std::int64_t, 3>;

void check_options(const Options& options, const Chip& chip) {
  if (options.strategy == Strategy::naive || options.strategy == Strategy::residue_first) {
    throw Unsupported(text("{} has no strategy {}: it runs every product by a tiling", chip.name,
                           to_string(*options.strategy)));
  }
  if (options.batch_invariant) {
    throw Unsupported(text("{} cannot be batch_invariant: its tilings follow the number of rows", chip.name));
  }
  Config foreign = options.config;
  foreign.tiling.reset();
  if (foreign != Config{}) {
    throw Unsupported(text("config {} is not for {}, which takes a tiling", to_string(foreign), chip.name));
  }
}

Mnk sizes_of(const lower::Step& step) { return {step.rows, step.columns, step.product->k()}; }

/// Of the products as the function wrote them.
std::vector<Mnk> written_sizes(const ir::Graph& graph) {
  std::vector<Mnk> all;
  for (const ir::Node& node : graph.nodes) {
    if (!is_product(node)) continue;
    const int last = node.shape.size() - 1;
    all.push_back({node.shape[last - 1], node.shape[last], k_of(graph, node)});
  }
  return all;
}

bool contains(const std::vector<Mnk>& all, const Mnk& sizes) {
  return std::ranges::find(all, sizes) != all.end();
}

void check_sizes(const Tiling& pinned, std::vector<Mnk> known, const lower::Pipeline& pipeline) {
  for (const lower::Step& step : pipeline.steps) {
    if (step.product && !contains(known, sizes_of(step))) known.push_back(sizes_of(step));
  }
  if (contains(known, pinned.shape)) return;
  const auto spell = [](const Mnk& sizes) { return join(sizes, " x "); };
  throw InvalidArgument(
      text("config is a tiling for m x n x k = {}, but the function multiplies {}: the sizes must match",
           spell(pinned.shape), known.empty() ? "nothing" : join(known, " and ", spell)));
}

/// Whether the step uses the pinned tiling. Any with the same K does, unless its sizes are those of another
/// of the function's products.
bool takes(const lower::Step& step, const Tiling& pinned, const std::vector<Mnk>& written) {
  const Mnk sizes = sizes_of(step);
  return sizes == pinned.shape || (sizes[kK] == pinned.shape[kK] && !contains(written, sizes));
}

void check_fit(const Tiling& pinned, const OperandLayout& operands, const Chip& chip) {
  check_cube_type(operands.dtype);
  if (pinned.used_cores > chip.cores) {
    throw Unsupported(
        text("the tiling uses {} cores, but {} has {}", pinned.used_cores, chip.name, chip.cores));
  }
  if (pinned.base_shape[kK] % k_unit(operands) != 0) {
    throw Unsupported("in the tiling, " + describe_misalignment(pinned.base_shape[kK], operands));
  }
  const CubeBuffers needed = footprint(pinned, operands);
  if (!fits(needed, chip.buffers)) {
    throw Unsupported(text("the tiling does not fit {} operands on {}: {}", to_string(operands.dtype),
                           chip.name, describe_overflow(needed, chip.buffers)));
  }
}

OperandLayout operands_of(const lower::Product& product) {
  const auto is_contiguous = [](const lower::Digits& digits) {
    return !digits.empty() && digits.back().stride == 1;
  };
  const lower::Segment& segment = product.segments.front();
  const lower::IndexMap& a = segment.left.map();
  return {segment.left.dtype(), is_contiguous(a.row) && !is_contiguous(a.column),
          is_contiguous(segment.right.map().column)};
}

/// Whether the program adds a value for each column straight to the product.
bool adds_bias(const lower::Step& step) {
  const auto source = [&](int position) -> const lower::Instruction& {
    while (step.program[position].op == ir::Op::promote) position = step.program[position].operands[0];
    return step.program[position];
  };
  const auto is_biased = [&](int sum, int bias) {
    if (source(sum).op != ir::Op::matmul || source(bias).op != ir::Op::input) return false;
    const lower::IndexMap& map = step.loads[source(bias).slot].map;
    return lower::is_broadcast(map.row) && (step.columns == 1 || !lower::is_broadcast(map.column));
  };
  return std::ranges::any_of(step.program, [&](const lower::Instruction& instruction) {
    const auto [first, second, unused] = instruction.operands;
    return instruction.op == ir::Op::add && (is_biased(first, second) || is_biased(second, first));
  });
}

std::string describe_buffers(const CubeBuffers& bytes) {
  return text("L1 {}, L0A {}, L0B {}, L0C {}, bias table {} bytes", bytes.l1, bytes.l0a, bytes.l0b, bytes.l0c,
              bytes.bias_table);
}

}  // namespace

NpuPlan make_plan(const lower::Problem& problem, const Options& options, const Chip& chip) {
  check_options(options, chip);
  NpuPlan plan{chip, lower::lower(problem, {.row_span = 0,
                                            .panels = 1,
                                            .segments = 1,
                                            .gathers_operands = false,
                                            .chunk_rows = options.chunk_rows,
                                            .rounds_intermediates = options.rounds_intermediates})};
  const std::optional<Tiling>& pinned = options.config.tiling;
  const std::vector<Mnk> written = written_sizes(problem.graph);
  if (pinned) check_sizes(*pinned, written, plan.pipeline);
  for (const lower::Step& step : plan.pipeline.steps) {
    std::optional<CubePlan>& cube = plan.steps.emplace_back();
    if (!step.product) continue;
    const OperandLayout operands = operands_of(*step.product);
    if (pinned && takes(step, *pinned, written)) {
      check_fit(*pinned, operands, chip);
      cube = {operands, {*pinned}};
    } else {
      cube = {operands, choose({sizes_of(step), chip, operands, adds_bias(step)})};
    }
  }
  return plan;
}

Plan describe(const NpuPlan& plan, const ir::Graph& graph) {
  Plan summary{.launches = static_cast<int>(plan.steps.size()),
               .workspace_bytes = static_cast<std::size_t>(plan.pipeline.workspace_bytes)};
  std::string& report = summary.report;
  report = text("{}: {} cube cores, each with {}\nworkspace {} bytes\n", plan.chip.name, plan.chip.cores,
                describe_buffers(plan.chip.buffers), summary.workspace_bytes);
  double most_work = 0;
  for (std::size_t i = 0; i < plan.steps.size(); ++i) {
    const lower::Step& step = plan.pipeline.steps[i];
    report += lower::describe(plan.pipeline, i, graph);
    if (step.original || !plan.steps[i]) continue;
    const auto& [operands, choice] = *plan.steps[i];
    report += text("  chosen: {}\n  takes {}\n", to_string(choice.tiling),
                   describe_buffers(footprint(choice.tiling, operands)));
    for (const std::string& reason : choice.rejections) report += text("  rejected: {}\n", reason);
    const double work =
        static_cast<double>(step.batches * step.rows * step.columns) * static_cast<double>(step.product->k());
    if (work > most_work) summary.config.tiling = choice.tiling;
    most_work = std::max(most_work, work);
  }
  return summary;
}

}  // namespace fusemm::npu
