// A function, traced for one set of argument types and shapes.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "api/cache.hpp"
#include "api/variant.hpp"
#include "fusemm/function.hpp"
#include "ir/builder.hpp"
#include "ir/graph.hpp"

namespace fusemm::api {

/// How many specializations a function keeps.
inline constexpr std::size_t kMaxSpecializations = 1024;

/// The value that stands for an argument in a trace.
Value declare(ir::Builder& builder, const std::string& name, const Argument& argument);

/// Safe to share among threads. Its methods take arguments with the key that it was traced for.
class Specialization {
 public:
  /// Which arguments are scalars, and the type and shape of the others.
  static Key key_of(std::span<const Argument> arguments);

  /// The options are resolved ones.
  Specialization(ir::Graph graph, Options options, Ownership ownership = {});

  [[nodiscard]] const ir::Graph& graph() const { return graph_; }
  [[nodiscard]] const Options& options() const { return options_; }
  [[nodiscard]] const std::vector<TensorType>& result_types() const { return result_types_; }

  [[nodiscard]] Operands operands(std::span<const Argument> arguments,
                                  std::span<const TensorView> results) const {
    return {graph_.argument_names, arguments, results};
  }

  /// Checks the results, and plans for the layout unless that has been done.
  [[nodiscard]] std::shared_ptr<const Variant> variant(const Operands& operands,
                                                       cuda::Partition partition = {}) const;

  /// The same for the SMs that `stream` may use. It also tunes, if the options ask for that.
  [[nodiscard]] std::shared_ptr<const Variant> variant_to_run(const Operands& operands, void* stream) const;
  /// The same, but if the caller's workspace is too small for that, the variant for the whole GPU.
  [[nodiscard]] std::shared_ptr<const Variant> variant_for(const Operands& operands,
                                                           const CallOptions& call) const;

  /// Without results, for row-major ones.
  [[nodiscard]] Plan plan(const Operands& operands, cuda::Partition partition = {}) const;

 private:
  void check_results(std::span<const TensorView> results) const;

  ir::Graph graph_;
  Options options_;
  Ownership ownership_;
  std::vector<TensorType> result_types_;
  Cache<Variant> variants_;
};

Gradient differentiate(const ir::Graph& graph, List<Argument> arguments, List<int> positions,
                       const Options& options);

}  // namespace fusemm::api
