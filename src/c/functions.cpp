// Functions and prepared launches.
#include <algorithm>
#include <vector>

#include "api/dlpack.hpp"
#include "c/status.hpp"
#include "c/tensors.hpp"
#include "core/config_text.hpp"
#include "core/naming.hpp"

struct fusemm_function {
  fusemm::Function function;
};

struct fusemm_launch {
  fusemm::Launch launch;
};

namespace fusemm::c {
namespace {

const Function& function_of(const fusemm_function* handle) { return required(handle, "function")->function; }

Argument to_argument(const fusemm_argument& argument) {
  if (argument.tensor == nullptr) return argument.scalar;
  if (const Quantized* quantized = quantized_in(*argument.tensor)) return *quantized;
  return api::view_of(*argument.tensor);
}

std::vector<Argument> to_arguments(const fusemm_argument* given, std::size_t count) {
  std::vector<Argument> arguments;
  arguments.reserve(count);
  for (const fusemm_argument& argument : required_items(given, count, "arguments")) {
    arguments.push_back(naming([&] { return text("argument {} ", arguments.size()); },
                               [&] { return to_argument(argument); }));
  }
  return arguments;
}

std::vector<TensorView> to_results(const DLTensor* given, std::size_t count) {
  std::vector<TensorView> results;
  results.reserve(count);
  for (const DLTensor& result : required_items(given, count, "results")) {
    results.push_back(
        naming([&] { return text("output {} ", results.size()); }, [&] { return plain_view_of(result); }));
  }
  return results;
}

CallOptions to_options(const fusemm_call* call) {
  return call != nullptr ? CallOptions{call->stream, call->workspace, call->workspace_bytes} : CallOptions{};
}

}  // namespace

// Inside a namespace, definitions do not take their visibility from the header.
#pragma GCC visibility push(default)
extern "C" {

fusemm_status fusemm_parse(const char* program, const char* const* options, fusemm_function** function) {
  return create(function, "function", [&] {
    Options parsed;
    for (; options != nullptr && options[0] != nullptr; options += 2) {
      set_option(parsed, options[0], required(options[1], text("the value of option '{}'", options[0])));
    }
    return new fusemm_function{parse(required(program, "program"), parsed)};
  });
}

void fusemm_free(fusemm_function* function) { delete function; }

size_t fusemm_argument_count(const fusemm_function* function) {
  return function != nullptr ? function->function.argument_names().size() : 0;
}

const char* fusemm_argument_name(const fusemm_function* function, size_t index) {
  return index < fusemm_argument_count(function) ? function->function.argument_names()[index].c_str()
                                                 : nullptr;
}

fusemm_status fusemm_result_types(const fusemm_function* function, const fusemm_argument* arguments,
                                  size_t argument_count, fusemm_result_type* types, size_t capacity,
                                  size_t* count) {
  return guarded([&] {
    const auto found = function_of(function).result_types(to_arguments(arguments, argument_count));
    const std::span written = required_items(types, std::min(capacity, found.size()), "types");
    *required(count, "count") = found.size();
    for (std::size_t index = 0; index < written.size(); ++index) written[index] = to_c(found[index]);
  });
}

fusemm_status fusemm_workspace_bytes(const fusemm_function* function, const fusemm_argument* arguments,
                                     size_t argument_count, const DLTensor* results, size_t result_count,
                                     size_t* bytes) {
  return guarded([&] {
    const Plan plan = function_of(function).plan(to_arguments(arguments, argument_count),
                                                 to_results(results, result_count));
    *required(bytes, "bytes") = plan.workspace_bytes;
  });
}

fusemm_status fusemm_run(const fusemm_function* function, const fusemm_argument* arguments,
                         size_t argument_count, const DLTensor* results, size_t result_count,
                         const fusemm_call* call) {
  return guarded([&] {
    function_of(function)(to_arguments(arguments, argument_count), to_results(results, result_count),
                          to_options(call));
  });
}

fusemm_status fusemm_prepare(const fusemm_function* function, const fusemm_argument* arguments,
                             size_t argument_count, const DLTensor* results, size_t result_count,
                             const fusemm_call* call, fusemm_launch** launch) {
  return create(launch, "launch", [&] {
    return new fusemm_launch{function_of(function).prepare(
        to_arguments(arguments, argument_count), to_results(results, result_count), to_options(call))};
  });
}

void fusemm_launch_free(fusemm_launch* launch) { delete launch; }

fusemm_status fusemm_launch_run(const fusemm_launch* launch, void* stream) {
  return guarded([&] { required(launch, "launch")->launch(stream); });
}

fusemm_status fusemm_launch_rebind(fusemm_launch* launch, const fusemm_argument* arguments,
                                   size_t argument_count, const DLTensor* results, size_t result_count,
                                   void* workspace, size_t workspace_bytes) {
  return guarded([&] {
    required(launch, "launch")
        ->launch.rebind(to_arguments(arguments, argument_count), to_results(results, result_count), workspace,
                        workspace_bytes);
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace fusemm::c
