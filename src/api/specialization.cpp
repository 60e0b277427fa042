#include "api/specialization.hpp"

#include <utility>

#include "core/counters.hpp"
#include "fusemm/error.hpp"

namespace fusemm::api {
namespace {

constexpr std::size_t kMaxVariants = 16;

}  // namespace

Value declare(ir::Builder& builder, const std::string& name, const Argument& argument) {
  if (argument.is_scalar()) return builder.scalar(name);
  const Value tensor = builder.tensor(name, argument.tensor().dtype, argument.tensor().shape);
  const int split = argument.split_axis();
  return split < 0 ? tensor : flatten(tensor, split, split + 1);
}

Key Specialization::key_of(std::span<const Argument> arguments) {
  Key key;
  for (const Argument& argument : arguments) {
    key.add(argument.is_scalar() ? -1 : static_cast<std::int64_t>(argument.tensor().dtype));
    key.add(argument.split_axis());
    key.add(argument.tensor().shape);
  }
  return key;
}

Specialization::Specialization(ir::Graph graph, Options options, Ownership ownership)
    : graph_(std::move(graph)),
      options_(std::move(options)),
      ownership_(std::move(ownership)),
      variants_(kMaxVariants) {
  for (const ir::NodeId result : graph_.results) {
    result_types_.push_back({graph_.nodes[result].dtype, graph_.nodes[result].shape});
  }
}

void Specialization::check_results(std::span<const TensorView> results) const {
  if (results.size() != result_types_.size()) {
    throw InvalidArgument(text("the function has {} results, but {} outputs were given: each needs one",
                               result_types_.size(), results.size()));
  }
  for (std::size_t index = 0; index < results.size(); ++index) {
    const TensorView& given = results[index];
    const TensorType& wanted = result_types_[index];
    if (given.dtype == wanted.dtype && given.shape == wanted.shape) continue;
    throw InvalidArgument(text("output {} is {} {}, but the result is {} {}: type and shape must match",
                               index, to_string(given.dtype), to_string(given.shape), to_string(wanted.dtype),
                               to_string(wanted.shape)));
  }
}

std::shared_ptr<const Variant> Specialization::variant(const Operands& operands,
                                                       cuda::Partition partition) const {
  check_results(operands.results);
  bool is_hit = true;
  auto found = variants_.get(Variant::key_of(operands, partition), [&] {
    is_hit = false;
    return std::make_shared<const Variant>(graph_, ownership_, options_, operands, partition);
  });
  if (is_hit) counters.cache_hits.fetch_add(1, std::memory_order_relaxed);
  return found;
}

std::shared_ptr<const Variant> Specialization::variant_to_run(const Operands& operands, void* stream) const {
  const Device device = device_of(operands);
  const bool runs_on_gpu = device.kind == Device::Kind::cuda && options_.backend != Backend::model;
  const cuda::Partition partition =
      runs_on_gpu ? cuda::partition_of(device.index, stream) : cuda::Partition{};
  std::shared_ptr<const Variant> found = variant(operands, partition);
  if (!found->awaits_tuning()) return found;
  std::shared_ptr<const Variant> tuned = found->tuned(operands, stream);
  if (!tuned) return found;
  variants_.replace(Variant::key_of(operands, partition), tuned);
  return tuned;
}

std::shared_ptr<const Variant> Specialization::variant_for(const Operands& operands,
                                                           const CallOptions& call) const {
  std::shared_ptr<const Variant> found = variant_to_run(operands, call.stream);
  const bool fits = call.workspace == nullptr || call.workspace_bytes >= found->kernel().workspace_bytes();
  return fits ? found : variant(operands);
}

Plan Specialization::plan(const Operands& operands, cuda::Partition partition) const {
  if (!operands.results.empty()) return variant(operands, partition)->describe();
  std::vector<TensorView> results;
  results.reserve(result_types_.size());
  for (const TensorType& type : result_types_) {
    const std::optional<int> updated = updated_argument(graph_, results.size());
    results.push_back(updated ? operands.arguments[*updated].tensor()
                              : TensorView(nullptr, type.dtype, type.shape, device_of(operands)));
  }
  return variant(this->operands(operands.arguments, results), partition)->describe();
}

}  // namespace fusemm::api
