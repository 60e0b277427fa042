#include "cpu/backend.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "cpu/memory.hpp"
#include "cpu/schedule.hpp"
#include "cpu/step_runner.hpp"
#include "cpu/sum_order.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cpu {
namespace {

/// Wider tiles would leave too little of K in cache: a temporary and a further step cost less.
constexpr std::int64_t kRowSpan = 512;
/// A thread keeps a workspace up to this size between calls.
constexpr std::int64_t kKeptWorkspaceBytes = 64 << 20;

void check_options(const Options& options) {
  const Config& config = options.config;
  if (options.strategy == Strategy::residue_first) {
    throw Unsupported("strategy residue_first runs the mma main loop, which the CPU does not have");
  }
  Config foreign = config;
  if (foreign.mainloop == Mainloop::simd) foreign.mainloop.reset();
  if (options.strategy == Strategy::naive && foreign != Config{}) {
    throw Unsupported(
        text("strategy naive leaves nothing to configure, but config is {}", to_string(config)));
  }
  foreign.tile.reset();
  foreign.split_k.reset();
  foreign.swap_operands = foreign.pack_a = foreign.pack_b = std::nullopt;
  if (foreign != Config{}) {
    throw Unsupported(
        text("config {} is for GPUs; the CPU takes mainloop=simd, tile, split_k, swap_operands, "
             "pack_a and pack_b",
             to_string(foreign)));
  }
  const std::array<int, 3> tile = config.tile.value_or(std::array{1, 1, 1});
  if (std::min({tile[0], tile[1], tile[2], config.split_k.value_or(1)}) < 1) {
    throw InvalidArgument(text("config {}: tile and split_k must be at least 1", to_string(config)));
  }
}

std::string describe_schedule(const Schedule& schedule) {
  const std::string threads = text("{} thread{}", schedule.threads, schedule.threads == 1 ? "" : "s");
  switch (schedule.loop) {
    case Schedule::Loop::none: return text("pointwise, on {}", threads);
    case Schedule::Loop::naive: return text("naive, on {}", threads);
    case Schedule::Loop::coded: return text("codes multiplied as they lie, on {}", threads);
    case Schedule::Loop::blocked: break;
  }
  return text("{}: {} micro-kernel, on {}", to_string(schedule.config), schedule.kernel->name, threads);
}

class CpuKernel final : public target::Kernel {
 public:
  CpuKernel(const lower::Problem& problem, const Options& options, const Machine& machine,
            lower::Pipeline pipeline)
      : graph_(problem.graph), machine_(machine), pipeline_(std::move(pipeline)), guard_(pipeline_, graph_) {
    std::int64_t shared_bytes = 0;
    for (const lower::Step& step : pipeline_.steps) {
      choices_.push_back(
          choose(step, machine, options.config, sum_order(options), options.strategy == Strategy::naive));
      const StepRunner& runner = runners_.emplace_back(step, machine, choices_.back().schedule);
      shared_bytes = std::max(shared_bytes, runner.shared_bytes());
      scratch_bytes_ = std::max(scratch_bytes_, round_up(runner.scratch_bytes(), lower::kWorkspaceAlignment));
    }
    workspace_bytes_ = pipeline_.workspace_bytes + shared_bytes;
  }

  [[nodiscard]] const lower::Pipeline& pipeline() const override { return pipeline_; }
  [[nodiscard]] std::size_t workspace_bytes() const override { return workspace_bytes_; }
  [[nodiscard]] std::shared_ptr<void> allocate_workspace() const override {
    return allocate(workspace_bytes_);
  }

  [[nodiscard]] Plan describe() const override {
    Plan plan{.launches = static_cast<int>(runners_.size()), .workspace_bytes = workspace_bytes()};
    plan.report = text("cpu: {}, up to {} threads, L1 {} KiB, L2 {} KiB\n", machine_.simd.name,
                       machine_.threads, machine_.l1_bytes >> 10, machine_.l2_bytes >> 10);
    plan.report += text("workspace {} bytes, scratch {} bytes\n", workspace_bytes_, scratch_bytes_);
    for (std::size_t i = 0; i < choices_.size(); ++i) {
      const lower::Step& step = pipeline_.steps[i];
      plan.report += lower::describe(pipeline_, i, graph_);
      if (step.original) continue;
      plan.report += text("  chosen: {}\n", describe_schedule(choices_[i].schedule));
      for (const std::string& reason : choices_[i].rejections)
        plan.report += text("  rejected: {}\n", reason);
      if (&step == largest_product(pipeline_)) plan.config = choices_[i].schedule.config;
    }
    return plan;
  }

  [[nodiscard]] std::optional<target::CallEstimate> estimate() const override {
    return estimate_of(pipeline_, machine_);
  }

  void compile(bool /*works_in_place*/) const override { thread_memory(scratch_bytes_); }

  void run(const target::Arguments& given) const override {
    target::Arguments arguments = given;
    const bool borrows = given.workspace == nullptr && workspace_bytes_ <= kKeptWorkspaceBytes;
    std::byte* const scratch = thread_memory(scratch_bytes_ + (borrows ? workspace_bytes_ : 0));
    std::shared_ptr<void> own;
    if (borrows) {
      arguments.workspace = scratch + scratch_bytes_;
    } else if (given.workspace == nullptr) {
      own = allocate_workspace();
      arguments.workspace = own.get();
    }
    const Call call = {pipeline_, arguments,
                       static_cast<std::byte*>(arguments.workspace) + pipeline_.workspace_bytes};
    guard_.run(arguments, [&](std::size_t step) { runners_[step].run(call, scratch); });
  }

 private:
  ir::Graph graph_;
  Machine machine_;
  lower::Pipeline pipeline_;
  target::IndexGuard guard_;
  std::vector<ScheduleChoice> choices_;
  std::vector<StepRunner> runners_;
  std::int64_t scratch_bytes_ = 0;
  std::int64_t workspace_bytes_ = 0;
};

}  // namespace

std::unique_ptr<target::Kernel> make_kernel(const lower::Problem& problem, const Options& options,
                                            const Machine& machine) {
  check_options(options);
  lower::Capabilities capabilities = capabilities_for(options);
  try {
    return std::make_unique<CpuKernel>(problem, options, machine, lower::lower(problem, capabilities));
  } catch (const Unsupported&) {
    capabilities.segments = 1;  // A config may suit each product, and not their sum.
    return std::make_unique<CpuKernel>(problem, options, machine, lower::lower(problem, capabilities));
  }
}

lower::Capabilities capabilities_for(const Options& options) {
  const auto& tile = options.config.tile;
  const std::int64_t fitting = tile ? std::min<std::int64_t>((*tile)[1], kRowSpan) : kRowSpan;
  // Under batch_invariant, only a row of one span is summed in the same order in the program and in a Fold.
  return {.row_span = options.batch_invariant ? kSpan : fitting,
          .decodes = [](const lower::Operand&, const lower::Operand&) { return true; },
          .is_batch_invariant = options.batch_invariant,
          .chunk_rows = options.chunk_rows,
          .rounds_intermediates = options.rounds_intermediates};
}

std::int64_t packing_width(DType dtype, std::int64_t lines) {
  // Narrower types are converted in every call, and that is quickest along K.
  if (dtype != DType::f32 && dtype != DType::f64) return 1;
  const std::int64_t width =
      std::ranges::find_if(this_machine().simd.routines->micro_kernels, [&](const simd::MicroKernel& kernel) {
        return kernel.name != nullptr && kernel.resident_type == dtype;
      })->width;
  return lines > 0 && lines % width == 0 ? width : 1;
}

}  // namespace fusemm::cpu
