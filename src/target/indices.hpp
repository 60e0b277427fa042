// Indices and the ends of groups, where the host can read them.
#pragma once

#include <cstring>
#include <functional>
#include <string>
#include <vector>

#include "target/kernel.hpp"

namespace fusemm::target {

inline std::int64_t read_index(const std::byte* base, DType dtype, std::int64_t offset) {
  if (dtype == DType::i32) return reinterpret_cast<const std::int32_t*>(base)[offset];
  return reinterpret_cast<const std::int64_t*>(base)[offset];
}

/// Negative if the index is out of range.
inline std::int64_t place_of(const lower::Lookup& lookup, std::int64_t index) {
  if (index < 0 && lookup.kind == lower::Lookup::Kind::wrapping) index += lookup.extent;
  return index < lookup.extent ? index : -1;
}

/// What messages call an index tensor.
std::string name_of_index(lower::Buffer buffer, const lower::Pipeline& pipeline, const ir::Graph& graph);
std::string describe_bad_index(std::string_view name, std::int64_t index, std::int64_t extent);
std::string describe_bad_end(std::string_view name, std::int64_t end, std::int64_t extent);

/// Runs a step that is an inversion. `index` reads the index at an offset.
void invert(const lower::Step& step, const std::function<std::int64_t(std::int64_t)>& index, std::byte* table,
            std::byte* members);

/// The size of the inversion's table.
std::int64_t table_bytes(const lower::Step& step);

/// Runs a pipeline's steps on the host, and checks each index and end before it is used. A bad one is named
/// in an error, and the results are put back as they were.
class IndexGuard {
 public:
  /// Keeps references to both.
  IndexGuard(const lower::Pipeline& pipeline, const ir::Graph& graph);

  /// Calls run_step(position) for each step whose condition holds. The arguments have a workspace.
  /// Throws InvalidArgument.
  template <class RunStep>
  void run(const Arguments& arguments, RunStep run_step) const {
    Backup backup;
    for (std::size_t step = 0; step < pipeline_.steps.size(); ++step) {
      if (!checks_.empty()) prepare(step, arguments, backup);
      const std::optional<lower::Buffer>& condition = pipeline_.steps[step].condition;
      if (!condition || read_index(address_of(*condition, pipeline_, arguments), DType::i32, 0) != 0)
        run_step(step);
    }
  }

 private:
  struct IndexCheck {
    std::size_t before = 0;  ///< The first step at which its tensor is there.
    const lower::Step* step = nullptr;
    const lower::Lookup* lookup = nullptr;  ///< Null for the ends of the step's groups.
  };

  /// Elements that steps have overwritten while an index was still to be computed.
  struct Backup {
    std::vector<std::pair<std::byte*, std::size_t>> runs;
    std::vector<std::byte> bytes;
  };

  void prepare(std::size_t step, const Arguments& arguments, Backup& backup) const;
  void save(const lower::Access& write, const Arguments& arguments, Backup& backup) const;
  /// Empty if there is none.
  [[nodiscard]] std::string fault_of(const IndexCheck& check, const Arguments& arguments) const;

  const lower::Pipeline& pipeline_;
  const ir::Graph& graph_;
  std::vector<IndexCheck> checks_;
};

}  // namespace fusemm::target
