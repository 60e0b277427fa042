// A specialization, planned for one device and one layout of its tensors.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "api/cache.hpp"
#include "api/layouts.hpp"
#include "api/operands.hpp"
#include "fusemm/function.hpp"
#include "gpu/cuda/device.hpp"
#include "ir/graph.hpp"
#include "lower/problem.hpp"
#include "target/kernel.hpp"

namespace fusemm::tune {
struct Record;
struct Tuned;
class Tuner;
}  // namespace fusemm::tune

namespace fusemm::api {

/// The bytes that a tensor lies within, counted from its address. An empty tensor has none.
struct ByteSpan {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] bool empty() const { return begin == end; }
};

/// What the caller promises of every call's memory. See lower::Problem.
struct Ownership {
  bool has_new_results = false;
  std::vector<int> spent_arguments;
};

/// Immutable. Its methods take operands with the key that it was made for.
class Variant {
 public:
  /// The device, its partition, and each tensor's strides and alignment. Checks that there is one device.
  static Key key_of(const Operands& operands, cuda::Partition partition);

  Variant(const ir::Graph& graph, const Ownership& ownership, const Options& options,
          const Operands& operands, cuda::Partition partition);

  [[nodiscard]] const target::Kernel& kernel() const { return *kernel_; }
  [[nodiscard]] Plan describe() const;
  /// Null if the plan is the cost model's.
  [[nodiscard]] const tune::Record* record() const { return record_.get(); }

  /// Whether the options ask for a tuning that has not been made.
  [[nodiscard]] bool awaits_tuning() const { return tuner_ != nullptr; }
  /// The variant to use from now on. Null while the stream is capturing.
  [[nodiscard]] std::shared_ptr<const Variant> tuned(const Operands& operands, void* stream) const;

  void run(const Operands& operands, const CallOptions& call) const;

  /// The tuned kernel, unless only the untuned one fits the caller's workspace, which may have been sized
  /// before the tuning.
  [[nodiscard]] const target::Kernel& kernel_for(const CallOptions& call) const;
  /// Checks the addresses, which the key leaves out. True if an output may lie in a side input.
  bool check(const target::Kernel& kernel, const Operands& operands, const CallOptions& call) const;
  /// Throws InvalidArgument if an output does lie in an argument that it does not update.
  void check_not_in_place(const Operands& operands) const;

 private:
  void adopt(tune::Tuned tuned);
  void check_workspace(std::size_t needed, const Operands& operands, const CallOptions& call) const;

  Options options_;
  Device device_;
  std::vector<ByteSpan> extents_;            ///< By operand.
  std::vector<std::optional<int>> updates_;  ///< By result: the argument that it overwrites.
  std::shared_ptr<const target::Kernel> kernel_;
  std::shared_ptr<const target::Kernel> untuned_kernel_;
  std::shared_ptr<const tune::Record> record_;
  std::shared_ptr<const tune::Tuner> tuner_;
};

}  // namespace fusemm::api
