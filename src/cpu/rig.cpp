// The CPU as the tuner sees it.
#include <algorithm>
#include <cstring>

#include "core/interrupt.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "cpu/backend.hpp"
#include "cpu/memory.hpp"
#include "cpu/threads.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cpu {
namespace {

class CpuPlanner final : public target::Planner {
 public:
  [[nodiscard]] std::string machine() const override {
    return text("cpu, {}, {} threads, L1 {} KiB, L2 {} KiB", machine_.simd.vectors, machine_.threads,
                machine_.l1_bytes >> 10, machine_.l2_bytes >> 10);
  }

  [[nodiscard]] lower::Capabilities capabilities(const Options& options) const override {
    return capabilities_for(options);
  }

  [[nodiscard]] std::vector<target::Choices> candidates(const lower::Problem& problem,
                                                        const Options& options) const override {
    std::vector<target::Choices> found;
    for (const Config& config : tuning_candidates(problem, options, machine_)) found.push_back({config});
    return found;
  }

  [[nodiscard]] std::unique_ptr<target::Kernel> make_kernel(const lower::Problem& problem,
                                                            const Options& options,
                                                            const target::Choices& choices) const override {
    if (choices.size() != 1) throw Unsupported(text("the CPU takes one config, not {}", choices.size()));
    Options chosen = options;
    chosen.config = choices[0];
    return cpu::make_kernel(problem, chosen, machine_);
  }

 private:
  Machine machine_ = this_machine();
};

class CpuRig final : public target::Rig {
 public:
  std::shared_ptr<void> allocate(std::size_t bytes) override {
    return cpu::allocate(static_cast<std::int64_t>(std::max<std::size_t>(bytes, 1)));
  }
  void fill(void* address, std::size_t bytes, unsigned char value) override {
    std::memset(address, value, bytes);
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    std::copy_n(static_cast<const char*>(from), bytes, static_cast<char*>(to));
  }

  std::vector<double> time(std::span<const std::function<void()>> runs) override {
    std::vector<double> seconds;
    for (const auto& run : runs) {
      stop_if_interrupted();
      evict();
      const Stopwatch stopwatch;
      run();
      seconds.push_back(stopwatch.seconds());
    }
    return seconds;
  }

 private:
  /// Every core reads the same bytes, so they take little of a shared L3.
  void evict() const {
    for_each_task(machine_.threads, machine_.threads, [&](std::int64_t /*task*/, int /*thread*/) {
      const volatile char* const bytes = filler_.data();
      for (std::size_t at = 0; at < filler_.size(); at += kCacheLine) static_cast<void>(bytes[at]);
    });
  }

  Machine machine_ = this_machine();
  std::vector<char> filler_ = std::vector<char>(2 * machine_.l2_bytes, 1);
};

}  // namespace

std::unique_ptr<target::Planner> make_planner() { return std::make_unique<CpuPlanner>(); }
std::unique_ptr<target::Rig> make_rig() { return std::make_unique<CpuRig>(); }

}  // namespace fusemm::cpu
