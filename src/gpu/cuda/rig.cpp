#include <new>

#include "core/text.hpp"
#include "gpu/cuda/backend.hpp"
#include "gpu/cuda/device.hpp"
#include "gpu/cuda/memory.hpp"
#include "gpu/cuda/module.hpp"
#include "gpu/cuda/recordings.hpp"

namespace fusemm::cuda {
namespace {

/// Reads zeros until they fill the L2 cache, and so leaves no dirty line for the next kernel to write back.
/// It also takes long enough for the host to queue the next runs, whose time then holds no launch overhead.
constexpr const char* kEvictSource = R"(
extern "C" __global__ void evict(uint4* zeros, long long count, long long least_cycles) {
  const long long start = clock64();
  unsigned seen = 0;
#pragma unroll 4
  for (long long at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
    const uint4 words = zeros[at];
    seen |= words.x | words.y | words.z | words.w;
  }
  if (seen != 0) zeros->x = 0;
  while (clock64() - start < least_cycles) {}
}
)";
constexpr int kRunsInARow = 4;
/// In shorter turns, kernels share one clock, and the one that draws more power looks as fast as the others.
constexpr double kSettlingSeconds = 0.04;
constexpr long long kEvictCycles = 200'000;
constexpr unsigned kEvictThreads = 1024;
constexpr std::int64_t kEvictWordBytes = 16;

class CudaPlanner final : public target::Planner {
 public:
  CudaPlanner(int device, Partition partition)
      : device_(device), partition_(partition), gpu_(gpu_of(device, partition)) {}

  [[nodiscard]] std::string machine() const override { return text("{}, {} SMs", gpu_.name, gpu_.sms); }

  [[nodiscard]] lower::Capabilities capabilities(const Options& options) const override {
    return gpu::capabilities_for(gpu_, options);
  }

  [[nodiscard]] std::vector<target::Choices> candidates(const lower::Problem& problem,
                                                        const Options& options) const override {
    return gpu::alternatives(gpu::make_plan(problem, options, gpu_), options, options.level);
  }

  [[nodiscard]] std::unique_ptr<target::Kernel> make_kernel(const lower::Problem& problem,
                                                            const Options& options,
                                                            const target::Choices& choices) const override {
    return cuda::make_kernel(problem, options, device_, partition_, choices);
  }

 private:
  int device_;
  Partition partition_;
  gpu::Gpu gpu_;
};

/// Its device is current for as long as it lives.
class CudaRig final : public target::Rig {
 public:
  CudaRig(int device, void* stream)
      : device_(device),
        stream_(stream),
        scope_(device),
        gpu_(gpu_of(device, partition_of(device, stream))) {}

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    try {
      return cuda::allocate(device_, bytes);
    } catch (const LaunchError&) {
      synchronize(device_, stream_);  // An earlier fault must not pass for a lack of memory.
      throw std::bad_alloc();
    }
  }
  void fill(void* address, std::size_t bytes, unsigned char value) override {
    cuda::fill(device_, address, value, bytes, stream_);
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    cuda::copy(device_, to, from, bytes, stream_);
    synchronize(device_, stream_);
  }
  [[nodiscard]] int runs_in_a_row() const override { return kRunsInARow; }
  [[nodiscard]] std::int64_t rotated_bytes() const override { return 3 * gpu_.l2_bytes; }
  [[nodiscard]] double settling_seconds() const override { return kSettlingSeconds; }

  std::function<void()> recorded(const target::Arguments& arguments, Recordings::Enqueue enqueue) override {
    if (!can_take_graph(device_, stream_)) return Rig::recorded(arguments, std::move(enqueue));
    return [graph = record(arguments, enqueue), stream = stream_] {
      check(driver().launch_graph(graph.get(), stream), "launch a candidate's kernels");
    };
  }

  std::vector<double> time(std::span<const std::function<void()>> runs) override {
    if (!zeros_) prepare_eviction();
    while (events_.size() < 2 * runs.size()) events_.push_back(make_event());
    for (std::size_t index = 0; index < runs.size(); ++index) {
      evict();
      mark(2 * index);
      runs[index]();
      mark(2 * index + 1);
    }
    synchronize(device_, stream_);
    std::vector<double> seconds;
    for (std::size_t index = 0; index < runs.size(); ++index) {
      float milliseconds = 0;
      check(driver().elapsed_ms(&milliseconds, events_[2 * index].get(), events_[2 * index + 1].get()),
            "read a timer");
      seconds.push_back(milliseconds / 1000.0);
    }
    return seconds;
  }

 private:
  static std::shared_ptr<void> make_event() {
    Handle event = nullptr;
    check(driver().create_event(&event, 0), "make a timer");
    return {event, driver().destroy_event};
  }

  void mark(std::size_t event) { check(driver().record_event(events_[event].get(), stream_), "set a timer"); }

  void prepare_eviction() {
    words_ = 2 * gpu_.l2_bytes / kEvictWordBytes;
    evict_ = load_kernel(device_, kEvictSource, "evict", 0);
    zeros_ = allocate(words_ * kEvictWordBytes);
    fill(zeros_.get(), words_ * kEvictWordBytes, 0);
  }

  void evict() {
    const LaunchConfig config{
        .grid = {static_cast<unsigned>(gpu_.sms), 1, 1}, .block = {kEvictThreads, 1, 1}, .stream = stream_};
    void* zeros = zeros_.get();
    long long cycles = kEvictCycles;
    void* parameters[] = {&zeros, &words_, &cycles};
    check(driver().launch(&config, evict_, parameters, nullptr), "empty the L2 cache");
  }

  int device_;
  void* stream_;
  DeviceScope scope_;
  gpu::Gpu gpu_;
  RelaxedCapture relaxed_;  ///< Another thread may be capturing.
  std::vector<std::shared_ptr<void>> events_;
  std::shared_ptr<void> zeros_;
  long long words_ = 0;
  Handle evict_ = nullptr;
};

}  // namespace

std::unique_ptr<target::Planner> make_planner(int device, Partition partition) {
  return std::make_unique<CudaPlanner>(device, partition);
}
std::unique_ptr<target::Rig> make_rig(int device, void* stream) {
  return std::make_unique<CudaRig>(device, stream);
}

}  // namespace fusemm::cuda
