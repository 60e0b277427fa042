// What a back end gives the API.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fusemm/options.hpp"
#include "fusemm/plan.hpp"
#include "lower/step.hpp"

namespace fusemm::target {

/// What a tuning decides. A GPU has one for each product, and the CPU one for all.
using Choices = std::vector<Config>;

/// Why a candidate cannot run.
struct Rejection {
  std::string reason;
};

/// The addresses and values of one call, already checked against the problem.
struct Arguments {
  std::span<void* const> tensors;   ///< By argument position; a scalar's entry is unused.
  std::span<const double> scalars;  ///< By argument position; a tensor's entry is unused.
  std::span<void* const> results;
  void* workspace = nullptr;  ///< Null: the back end finds its own, for the time of the call.
  void* stream = nullptr;
  bool works_in_place = false;  ///< A result may lie in an argument, so steps must not overlap in time.
  /// The tuner is timing its kernels, so the call is not worth recording in a graph.
  bool is_trial = false;
};

/// The address from which the offsets of an access count.
inline std::byte* address_of(lower::Buffer buffer, const lower::Pipeline& pipeline,
                             const Arguments& arguments) {
  switch (buffer.kind) {
    case lower::Buffer::Kind::argument: return static_cast<std::byte*>(arguments.tensors[buffer.index]);
    case lower::Buffer::Kind::result: return static_cast<std::byte*>(arguments.results[buffer.index]);
    case lower::Buffer::Kind::temporary: break;
  }
  const auto lender = pipeline.lenders.find(buffer.index);
  std::byte* const start = lender == pipeline.lenders.end() ? static_cast<std::byte*>(arguments.workspace)
                                                            : address_of(lender->second, pipeline, arguments);
  return start + pipeline.temporary_offsets[buffer.index];
}

/// What other libraries achieve on a device, to estimate the same work unfused.
struct Rates {
  double launch_ns = 0;  ///< With the host's time.
  double bytes_per_ns = 0;
  double operations_per_ns = 0;  ///< On single elements.
  /// How many times as fast the vendor's library multiplies, with instructions that we do not use.
  double (*library_lead)(DType) = [](DType) { return 1.0; };
};

struct CallEstimate {
  double ns = 0;  ///< Of one call, with the host's time.
  Rates rates;
};

/// A planned problem. Safe to use from several threads at once.
class Kernel {
 public:
  virtual ~Kernel() = default;

  /// The steps that run() takes. The overlap rules are checked against them.
  [[nodiscard]] virtual const lower::Pipeline& pipeline() const = 0;
  /// For temporaries and the back end's own needs together. Its contents need not survive between calls.
  [[nodiscard]] virtual std::size_t workspace_bytes() const = 0;
  [[nodiscard]] virtual std::shared_ptr<void> allocate_workspace() const = 0;
  /// Compiles and runs nothing.
  [[nodiscard]] virtual Plan describe() const = 0;
  /// Nothing, if the target has no model of time.
  [[nodiscard]] virtual std::optional<CallEstimate> estimate() const { return std::nullopt; }
  /// Does now what the first run() would otherwise have to.
  virtual void compile(bool /*works_in_place*/) const {}
  virtual void run(const Arguments& arguments) const = 0;
};

}  // namespace fusemm::target
