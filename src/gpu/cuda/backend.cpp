#include "gpu/cuda/backend.hpp"

#include <array>
#include <atomic>
#include <mutex>
#include <optional>

#include "core/interrupt.hpp"
#include "gpu/codegen/codegen.hpp"
#include "gpu/cuda/launcher.hpp"
#include "gpu/cuda/memory.hpp"
#include "gpu/cuda/reclaim.hpp"
#include "gpu/cuda/recordings.hpp"
#include "gpu/plan/joining.hpp"

namespace fusemm::cuda {
namespace {

/// Memory for one call, from the stream's own pool.
class StreamMemory {
 public:
  StreamMemory(std::size_t bytes, Handle stream) : stream_(stream) {
    if (bytes > 0) check(driver().allocate_on(&address_, bytes, stream), "allocate a workspace");
  }
  ~StreamMemory() {
    if (address_ != nullptr) driver().free_on(address_, stream_);
  }
  StreamMemory(const StreamMemory&) = delete;
  StreamMemory& operator=(const StreamMemory&) = delete;

  [[nodiscard]] void* address() const { return address_; }

 private:
  Handle stream_;
  void* address_ = nullptr;
};

class CudaKernel final : public target::Kernel {
 public:
  CudaKernel(gpu::GpuPlan plan, ir::Graph graph, int device)
      : plan_(std::move(plan)),
        graph_(std::move(graph)),
        device_(device),
        is_worth_recording_(gpu::is_bound_by_launches(plan_)) {}

  [[nodiscard]] const lower::Pipeline& pipeline() const override { return plan_.pipeline; }
  [[nodiscard]] std::size_t workspace_bytes() const override { return plan_.pipeline.workspace_bytes; }
  [[nodiscard]] std::shared_ptr<void> allocate_workspace() const override {
    return allocate(device_, workspace_bytes());
  }

  [[nodiscard]] Plan describe() const override {
    Plan described = gpu::describe(plan_, graph_);
    described.source = gpu::source_of(plan_);
    return described;
  }

  [[nodiscard]] std::optional<target::CallEstimate> estimate() const override {
    return gpu::estimate_of(plan_);
  }

  void compile(bool works_in_place) const override { launchers(works_in_place); }

  void run(const target::Arguments& given) const override {
    const std::vector<Launcher>& kernels = launchers(given.works_in_place);
    const DeviceScope scope(device_);
    const StreamMemory own(given.workspace == nullptr ? workspace_bytes() : 0, given.stream);
    target::Arguments arguments = given;
    if (given.workspace == nullptr) arguments.workspace = own.address();
    const auto enqueue = [&](const target::Arguments& on_stream) {
      for (const Launcher& launcher : kernels) launcher.run(on_stream);
    };
    if (!is_worth_recording_ || given.is_trial || !recordings_.launch(device_, arguments, enqueue))
      enqueue(arguments);
    reclaim();
  }

 private:
  struct Launchers {
    std::atomic<bool> is_compiled = false;
    std::vector<Launcher> kernels;
  };

  /// In place, steps that share a kernel could overwrite each other's inputs, so each gets its own.
  const std::vector<Launcher>& launchers(bool works_in_place) const {
    Launchers& own = launchers_.at(works_in_place ? 1 : 0);
    if (own.is_compiled.load(std::memory_order_acquire)) return own.kernels;
    const auto lock = lock_unless_interrupted(mutex_);
    if (!own.is_compiled.load(std::memory_order_relaxed))
      own.kernels = make_launchers(gpu::kernels_of(plan_, !works_in_place));
    own.is_compiled.store(true, std::memory_order_release);
    return own.kernels;
  }

  [[nodiscard]] std::vector<Launcher> make_launchers(const std::vector<gpu::JoinedLaunches>& launches) const {
    constexpr std::size_t kCompilesAtOnce = 8;
    std::vector<std::optional<Launcher>> made(launches.size());
    run_side_by_side(launches.size(), kCompilesAtOnce, [&](std::size_t index) {
      made[index].emplace(launches[index], plan_.pipeline, graph_, device_, plan_.gpu.overlaps_launches());
    });
    std::vector<Launcher> launchers;
    launchers.reserve(made.size());
    for (std::optional<Launcher>& launcher : made) launchers.push_back(std::move(launcher).value());
    return launchers;
  }

  gpu::GpuPlan plan_;
  ir::Graph graph_;
  int device_;
  bool is_worth_recording_;
  mutable Recordings recordings_;
  mutable std::mutex mutex_;
  mutable std::array<Launchers, 2> launchers_;
};

}  // namespace

std::unique_ptr<target::Kernel> make_kernel(const lower::Problem& problem, const Options& options, int device,
                                            Partition partition, std::span<const Config> choices) {
  return std::make_unique<CudaKernel>(gpu::make_plan(problem, options, gpu_of(device, partition), choices),
                                      problem.graph, device);
}

}  // namespace fusemm::cuda
