// A chip's global memory: the tensors of one call, and its workspace.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "lower/problem.hpp"
#include "target/kernel.hpp"
#include "target/model/region.hpp"

namespace fusemm::model {

class GlobalMemory {
 public:
  /// Allocates the workspace if the call brings none.
  GlobalMemory(const lower::Problem& problem, const lower::Pipeline& pipeline,
               const target::Arguments& arguments);

  Region& region(lower::Buffer buffer);
  /// With the workspace.
  [[nodiscard]] const target::Arguments& arguments() const { return given_; }
  [[nodiscard]] double scalar(std::int64_t position) const;

  /// An entry of an index tensor, at an offset from the start of its buffer.
  std::int64_t index_at(lower::Buffer buffer, DType dtype, std::int64_t offset);
  /// Runs a step that is an inversion, as one kernel.
  void invert(const lower::Step& step);
  /// Whether the access may write elements that hold something already.
  [[nodiscard]] bool overwrites(const lower::Access& write) const;

  /// Lets the running kernel read what it writes to `region`, because it orders those accesses itself.
  void allow_exchange(const Region& region) { exchanged_.push_back(&region); }
  /// Fails if the kernel's accesses to the workspace would race, and notes what it has overwritten.
  void end_kernel();
  /// Fails unless every element of every result has been written.
  void end_call() const;

 private:
  /// Temporaries take turns in the same bytes. Each has its own region, up to the end of the workspace or of
  /// its lender.
  struct Temporary {
    Region region;
    std::int64_t offset = 0;
    const Region* lender = nullptr;

    [[nodiscard]] IndexRange in_workspace(IndexRange range) const {
      return {range.begin + offset, range.end + offset};
    }
    IndexRange filled;
  };

  [[nodiscard]] Temporary make_temporary(lower::Buffer buffer) const;

  const lower::Problem& problem_;
  const lower::Pipeline& pipeline_;
  target::Arguments given_;
  std::shared_ptr<void> own_workspace_;
  std::vector<std::optional<Region>> arguments_;
  std::vector<Region> results_;
  std::map<int, Temporary> temporaries_;
  std::vector<const Region*> exchanged_;
};

}  // namespace fusemm::model
