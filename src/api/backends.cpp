#include "api/backends.hpp"

#include "core/config_text.hpp"
#include "core/environment.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "cpu/backend.hpp"
#include "fusemm/error.hpp"
#include "gpu/codegen/codegen.hpp"
#include "gpu/cuda/backend.hpp"
#include "gpu/model/replay.hpp"
#include "npu/model/replay.hpp"
#include "npu/rules.hpp"
#include "target/model/region.hpp"

namespace fusemm::api {
namespace {

Strategy default_strategy() {
  const std::string name = environment("FUSEMM_STRATEGY");
  if (name.empty()) return Strategy::automatic;
  return naming([] { return text("FUSEMM_STRATEGY: "); }, [&] { return parse_strategy(name); });
}

bool is_modelled(const Options& options, Device device) {
  return device.kind == Device::Kind::cpu && !options.platform.empty();
}

Plan summary_of(const gpu::GpuPlan& plan, const ir::Graph& graph) {
  Plan summary = gpu::describe(plan, graph);
  summary.source = gpu::source_of(plan);
  return summary;
}

Plan summary_of(const npu::NpuPlan& plan, const ir::Graph& graph) { return npu::describe(plan, graph); }

template <class ChipPlan>
class ModelKernel final : public target::Kernel {
 public:
  ModelKernel(lower::Problem problem, ChipPlan plan) : problem_(std::move(problem)), plan_(std::move(plan)) {}

  [[nodiscard]] const lower::Pipeline& pipeline() const override { return plan_.pipeline; }
  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_.pipeline.workspace_bytes; }
  [[nodiscard]] std::shared_ptr<void> allocate_workspace() const override {
    return model::allocate(workspace_bytes());
  }
  [[nodiscard]] Plan describe() const override { return summary_of(plan_, problem_.graph); }
  [[nodiscard]] std::optional<target::CallEstimate> estimate() const override {
    if constexpr (std::is_same_v<ChipPlan, gpu::GpuPlan>) return gpu::estimate_of(plan_);
    return std::nullopt;
  }
  void run(const target::Arguments& arguments) const override { model::replay(problem_, plan_, arguments); }

 private:
  lower::Problem problem_;
  ChipPlan plan_;
};

void check_platform(const Options& options) {
  if (!options.platform.empty()) {
    std::vector<std::string_view> known(std::begin(gpu::kGpuPlatforms), std::end(gpu::kGpuPlatforms));
    for (const std::string_view name : npu::kNpuPlatforms) known.push_back(name);
    find_name("platform", options.platform, known);
  }
  if (!options.config.tiling) return;
  if (!npu::find_chip(options.platform)) {
    throw InvalidArgument(
        text("config is a tiling, so platform must be one of {}", join(npu::kNpuPlatforms, ", ")));
  }
  npu::check_record(*options.config.tiling);
}

std::unique_ptr<target::Kernel> make_model_kernel(const lower::Problem& problem, const Options& options) {
  if (const std::optional<npu::Chip> chip = npu::find_chip(options.platform)) {
    return std::make_unique<ModelKernel<npu::NpuPlan>>(problem, npu::make_plan(problem, options, *chip));
  }
  const gpu::Gpu gpu = gpu::find_gpu(options.platform).value();
  return std::make_unique<ModelKernel<gpu::GpuPlan>>(problem, gpu::make_plan(problem, options, gpu));
}

}  // namespace

Options resolve(Options options) {
  if (!options.strategy) options.strategy = default_strategy();
  if (options.level < 1 || options.level > 3) {
    throw InvalidArgument(text("unknown level {}: the known ones are 1, 2, 3", options.level));
  }
  if (options.max_sms < 0) {
    throw InvalidArgument(text("max_sms is {}: it must be positive, or 0 for all", options.max_sms));
  }
  if (options.chunk_rows < 0 || options.chunk_rows % lower::kChunkGranule != 0) {
    throw InvalidArgument(
        text("chunk_rows is {}: it must be a multiple of {}, or 0 to let the planner choose",
             options.chunk_rows, lower::kChunkGranule));
  }
  check_config(options.config);
  // Which values get rounded depends on the batch's size.
  if (options.batch_invariant) options.rounds_intermediates = false;
  if (options.backend == Backend::model && options.platform.empty()) options.platform = "h100";
  check_platform(options);
  return options;
}

std::unique_ptr<target::Kernel> make_kernel(const lower::Problem& problem, const Options& options,
                                            Device device, cuda::Partition partition) {
  if (is_modelled(options, device)) return make_model_kernel(problem, options);
  if (options.backend == Backend::model) {
    throw InvalidArgument(text("backend 'model' takes host tensors, but these are on {}", to_string(device)));
  }
  if (npu::find_chip(options.platform)) {
    throw InvalidArgument(
        text("platform '{}' takes host tensors, but these are on {}", options.platform, to_string(device)));
  }
  if (device.kind == Device::Kind::cuda) return cuda::make_kernel(problem, options, device.index, partition);
  return cpu::make_kernel(problem, options);
}

void check_runnable(const Options& options, Device device) {
  if (!is_modelled(options, device) || options.backend == Backend::model) return;
  throw InvalidArgument(
      text("platform '{}' can plan for host tensors but not run them: move them to the device, "
           "or set backend to 'model'",
           options.platform));
}

}  // namespace fusemm::api
