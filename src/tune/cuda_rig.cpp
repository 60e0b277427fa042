#include <algorithm>
#include <new>

#include "core/text.hpp"
#include "gpu/cuda/backend.hpp"
#include "gpu/cuda/device.hpp"
#include "gpu/cuda/memory.hpp"
#include "gpu/cuda/module.hpp"
#include "tune/devices.hpp"

namespace fusemm::tune {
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
constexpr long long kEvictCycles = 200'000;
constexpr unsigned kEvictThreads = 1024;
constexpr std::int64_t kEvictWordBytes = 16;

class CudaPlanner final : public Planner {
 public:
  CudaPlanner(int device, cuda::Partition partition)
      : device_(device), partition_(partition), gpu_(cuda::gpu_of(device, partition)) {}

  [[nodiscard]] std::string machine() const override { return text("{}, {} SMs", gpu_.name, gpu_.sms); }

  [[nodiscard]] lower::Limits limits(const Options& options) const override {
    return gpu::limits_for(gpu_, options);
  }

  [[nodiscard]] std::vector<Choices> candidates(const lower::Problem& problem,
                                                const Options& options) const override {
    return gpu::alternatives(gpu::make_plan(problem, options, gpu_), options, options.level);
  }

  [[nodiscard]] std::unique_ptr<target::Kernel> make_kernel(const lower::Problem& problem,
                                                            const Options& options,
                                                            const Choices& choices) const override {
    return cuda::make_kernel(problem, options, device_, partition_, choices);
  }

 private:
  int device_;
  cuda::Partition partition_;
  gpu::Gpu gpu_;
};

/// Its device is current for as long as it lives.
class CudaRig final : public Rig {
 public:
  CudaRig(int device, void* stream) : device_(device), stream_(stream), scope_(device) {}

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    try {
      return cuda::allocate(device_, bytes);
    } catch (const LaunchError&) {
      cuda::synchronize(device_, stream_);  // An earlier fault must not pass for a lack of memory.
      throw std::bad_alloc();
    }
  }
  void fill(void* address, std::size_t bytes, unsigned char value) override {
    cuda::fill(device_, address, value, bytes, stream_);
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    cuda::copy(device_, to, from, bytes, stream_);
    cuda::synchronize(device_, stream_);
  }
  [[nodiscard]] int runs_in_a_row() const override { return kRunsInARow; }

  std::vector<double> time(std::span<const std::function<void()>> runs) override {
    if (!zeros_) prepare_eviction();
    while (events_.size() < 2 * runs.size()) events_.push_back(make_event());
    for (std::size_t index = 0; index < runs.size(); ++index) {
      evict();
      record(2 * index);
      runs[index]();
      record(2 * index + 1);
    }
    cuda::synchronize(device_, stream_);
    std::vector<double> seconds;
    for (std::size_t index = 0; index < runs.size(); ++index) {
      float milliseconds = 0;
      cuda::check(
          cuda::driver().elapsed_ms(&milliseconds, events_[2 * index].get(), events_[2 * index + 1].get()),
          "read a timer");
      seconds.push_back(milliseconds / 1000.0);
    }
    return seconds;
  }

 private:
  static std::shared_ptr<void> make_event() {
    cuda::Handle event = nullptr;
    cuda::check(cuda::driver().create_event(&event, 0), "make a timer");
    return {event, cuda::driver().destroy_event};
  }

  void record(std::size_t event) {
    cuda::check(cuda::driver().record_event(events_[event].get(), stream_), "set a timer");
  }

  void prepare_eviction() {
    const gpu::Gpu gpu = cuda::gpu_of(device_, cuda::partition_of(device_, stream_));
    sms_ = gpu.sms;
    words_ = 2 * gpu.l2_bytes / kEvictWordBytes;
    evict_ = cuda::load_kernel(device_, kEvictSource, "evict", 0);
    zeros_ = allocate(words_ * kEvictWordBytes);
    fill(zeros_.get(), words_ * kEvictWordBytes, 0);
  }

  void evict() {
    const cuda::LaunchConfig config{.grid = {sms_, 1, 1}, .block = {kEvictThreads, 1, 1}, .stream = stream_};
    void* zeros = zeros_.get();
    long long cycles = kEvictCycles;
    void* parameters[] = {&zeros, &words_, &cycles};
    cuda::check(cuda::driver().launch(&config, evict_, parameters, nullptr), "empty the L2 cache");
  }

  int device_;
  void* stream_;
  cuda::DeviceScope scope_;
  cuda::RelaxedCapture relaxed_;  ///< Another thread may be capturing.
  std::vector<std::shared_ptr<void>> events_;
  std::shared_ptr<void> zeros_;
  long long words_ = 0;
  unsigned sms_ = 0;
  cuda::Handle evict_ = nullptr;
};

}  // namespace

std::unique_ptr<Planner> cuda_planner(int device, cuda::Partition partition) {
  return std::make_unique<CudaPlanner>(device, partition);
}
std::unique_ptr<Rig> cuda_rig(int device, void* stream) { return std::make_unique<CudaRig>(device, stream); }

}  // namespace fusemm::tune
