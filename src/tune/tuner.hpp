// Finds a problem's tuning result, or makes it.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "tune/search.hpp"

namespace fusemm::tune {

/// Whether a tuning result could replace the cost model's plan, whose steps these are.
bool is_tunable(const lower::Pipeline& pipeline, const Options& options);

/// Immutable, and safe to share among threads.
class Tuner {
 public:
  /// `pipeline` is that of the cost model's plan.
  Tuner(lower::Problem problem, Options options, Device device, cuda::Partition partition,
        const lower::Pipeline& pipeline);

  /// A record of any level that fits the real sizes. It may be for another of the problem's lowerings.
  [[nodiscard]] std::optional<Tuned> find() const;

  /// Searches and stores, unless another thread or process has done so meanwhile. If memory is too short for
  /// a search, gives a record of a lower level, or nothing. The stream must not be capturing. An interrupt
  /// leaves no record.
  [[nodiscard]] std::optional<Tuned> tune(const target::Arguments& arguments) const;

 private:
  /// A key describes steps, so each lowering has its own keys.
  struct Lowering {
    lower::Fusions omitted = 0;
    RecordKey bucket_key;
    RecordKey exact_key;
  };

  /// Sets `key` to where a new record belongs: the exact key, if the bucket's record does not fit.
  [[nodiscard]] std::optional<Tuned> look_up(const Lowering& lowering, const RecordKey*& key) const;

  lower::Problem problem_;  ///< Pinned to the cost model's lowering.
  Options options_;
  Device device_;
  std::unique_ptr<const Planner> planner_;
  std::vector<Lowering> lowerings_;  ///< The cost model's first.
};

/// Some lines for a plan's report.
std::string describe(const Record& record);

}  // namespace fusemm::tune
