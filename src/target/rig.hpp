// All that the tuner needs of a device.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "lower/lower.hpp"
#include "target/kernel.hpp"

namespace fusemm::target {

/// Plans for a device. It touches no memory there, so it may be used under graph capture.
class Planner {
 public:
  virtual ~Planner() = default;

  /// Whatever about the device can change the winner.
  [[nodiscard]] virtual std::string machine() const = 0;
  /// Of lower::lowerings.
  [[nodiscard]] virtual lower::Capabilities capabilities(const Options& options) const = 0;
  /// For options.level, within options.config. The cost model's choice comes first.
  [[nodiscard]] virtual std::vector<Choices> candidates(const lower::Problem& problem,
                                                        const Options& options) const = 0;
  /// Throws Unsupported if the choices do not fit the problem.
  [[nodiscard]] virtual std::unique_ptr<Kernel> make_kernel(const lower::Problem& problem,
                                                            const Options& options,
                                                            const Choices& choices) const = 0;
};

/// Memory and a clock, for one thread. Everything is ordered on one stream.
class Rig {
 public:
  virtual ~Rig() = default;

  /// Aligned as a workspace is. Throws std::bad_alloc. It must be freed before the rig is.
  virtual std::shared_ptr<void> allocate(std::size_t bytes) = 0;
  virtual void fill(void* address, std::size_t bytes, unsigned char value) = 0;
  /// Each side may be the host's or the device's. It waits for all earlier work, and for the copy.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  /// How many runs show a kernel's time in a stream of others.
  [[nodiscard]] virtual int runs_in_a_row() const { return 1; }
  /// Runs whose inputs add up to this find none of them in the cache.
  [[nodiscard]] virtual std::int64_t rotated_bytes() const { return 0; }
  /// How long the clock takes to follow a kernel's power.
  [[nodiscard]] virtual double settling_seconds() const { return 0; }
  /// enqueue(arguments), in the form that takes the host least time.
  virtual std::function<void()> recorded(const Arguments& arguments,
                                         std::function<void(const Arguments&)> enqueue) {
    return std::bind_front(std::move(enqueue), arguments);
  }
  /// Runs each once, in order, each from a cold L2 cache, and gives its seconds on the device.
  virtual std::vector<double> time(std::span<const std::function<void()>> runs) = 0;
};

}  // namespace fusemm::target
