#include "fusemm/function.hpp"

#include "api/backends.hpp"
#include "api/bound_call.hpp"
#include "api/specialization.hpp"
#include "core/counters.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/graph.hpp"
#include "ir/parse.hpp"
#include "ir/quantizing.hpp"

namespace fusemm {

class Function::State {
 public:
  State(std::vector<std::string> names, Body body, const Options& options)
      : names_(std::move(names)),
        body_(std::move(body)),
        options_(api::resolve(options)),
        specializations_(api::kMaxSpecializations) {
    if (!body_) throw InvalidArgument("the function's body is empty");
  }

  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  [[nodiscard]] const Options& options() const { return options_; }

  [[nodiscard]] std::shared_ptr<const api::Specialization> specialize(List<Argument> arguments) const {
    if (arguments.size() != names_.size()) {
      throw InvalidArgument(fusemm::text("the function takes {} arguments ({}), but {} were given",
                                         names_.size(), join(names_, ", "), arguments.size()));
    }
    return specializations_.get(api::Specialization::key_of(arguments), [&] {
      return std::make_shared<const api::Specialization>(trace(arguments), options_);
    });
  }

 private:
  [[nodiscard]] ir::Graph trace(List<Argument> arguments) const {
    ir::Builder builder(options_.batch_invariant);
    std::vector<Value> values;
    values.reserve(arguments.size());
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      values.push_back(api::declare(builder, names_[index], arguments[index]));
    }
    return builder.finish(body_(values));
  }

  std::vector<std::string> names_;
  Body body_;
  Options options_;
  api::Cache<api::Specialization> specializations_;
};

Function::Function(std::vector<std::string> argument_names, Body body, const Options& options)
    : state_(std::make_shared<const State>(std::move(argument_names), std::move(body), options)) {}

void Function::operator()(List<Argument> arguments, List<TensorView> results, const CallOptions& call) const {
  const auto traced = state_->specialize(arguments);
  const api::Operands operands = traced->operands(arguments, results);
  traced->variant_for(operands, call)->run(operands, call);
}

Launch Function::prepare(List<Argument> arguments, List<TensorView> results, const CallOptions& call) const {
  const auto traced = state_->specialize(arguments);
  const api::Operands operands = traced->operands(arguments, results);
  return Launch(api::BoundCall(traced->variant_for(operands, call), operands, call));
}

const std::vector<std::string>& Function::argument_names() const { return state_->names(); }

std::vector<TensorType> Function::result_types(List<Argument> arguments) const {
  return state_->specialize(arguments)->result_types();
}

std::vector<std::optional<QuantizedType>> Function::quantized_types(List<Argument> arguments) const {
  const auto traced = state_->specialize(arguments);
  const ir::Graph& graph = traced->graph();
  std::vector<std::optional<QuantizedType>> types(graph.results.size());
  for (std::size_t index = 0; index < types.size(); ++index) {
    const ir::Node& node = graph.nodes[graph.results[index]];
    if (!ir::is_quantized_as(node, ir::QuantizedAs::memory)) continue;
    const ir::Node& source = graph.nodes[node.operands[0]];
    const QuantizedForm form = ir::form_of(node, source.shape);
    types[index] = {form.type, form.block, form.scale_type, {source.dtype, source.shape}};
  }
  return types;
}

Plan Function::plan(List<Argument> arguments, List<TensorView> results) const {
  const auto traced = state_->specialize(arguments);
  return traced->plan(traced->operands(arguments, results));
}

std::string Function::text(List<Argument> arguments) const {
  return ir::to_text(state_->specialize(arguments)->graph());
}

Gradient Function::differentiate(List<Argument> arguments, List<int> positions) const {
  return api::differentiate(state_->specialize(arguments)->graph(), arguments, positions, state_->options());
}

Launch::Launch(const api::BoundCall& call) : call_(std::make_unique<api::BoundCall>(call)) {}
Launch::~Launch() = default;
Launch::Launch(const Launch& other) : Launch(*other.call_) {}

Launch& Launch::operator=(const Launch& other) {
  if (this != &other) call_ = std::make_unique<api::BoundCall>(*other.call_);
  return *this;
}

void Launch::operator()() const { call_->run(call_->stream()); }
void Launch::operator()(void* stream) const { call_->run(stream); }

void Launch::rebind(List<Argument> arguments, List<TensorView> results, void* workspace,
                    std::size_t workspace_bytes) {
  call_->rebind(arguments, results, workspace, workspace_bytes);
}

Stats stats() { return {counters.compiles, counters.cache_hits, counters.tunings}; }

Function parse(std::string_view program, const Options& options) {
  const ir::ParsedProgram parsed(program);
  auto body = [parsed](std::span<const Value> values) {
    return parsed.evaluate(std::vector<ir::Term>(values.begin(), values.end()));
  };
  return {parsed.argument_names(), std::move(body), options};
}

}  // namespace fusemm
