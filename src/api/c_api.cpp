#include <exception>
#include <vector>

#include "api/dlpack.hpp"
#include "core/config_text.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "fusemm/function.hpp"
#include "fusemm/fusemm.h"

struct fusemm_function {
  fusemm::Function function;
};

namespace fusemm::api {
namespace {

static_assert(FUSEMM_MAX_RANK == kMaxRank);

thread_local std::array<char, 4096> last_error{};

/// Allocates nothing, since memory may be what ran out.
fusemm_status fail_with(fusemm_status status, const std::exception& error) {
  last_error[std::string_view(error.what()).copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

template <class Work>
fusemm_status guarded(Work work) {
  try {
    work();
    return FUSEMM_OK;
  } catch (const InvalidArgument& error) {
    return fail_with(FUSEMM_INVALID_ARGUMENT, error);
  } catch (const Unsupported& error) {
    return fail_with(FUSEMM_UNSUPPORTED, error);
  } catch (const Interrupted& error) {
    return fail_with(FUSEMM_INTERRUPTED, error);
  } catch (const std::exception& error) {
    return fail_with(FUSEMM_FAILED, error);
  }
}

template <class T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) throw InvalidArgument(text("{} is NULL", name));
  return pointer;
}

template <class T>
std::span<T> required_items(T* items, std::size_t count, std::string_view name) {
  return {count == 0 ? items : required(items, name), count};
}

const Function& function_of(const fusemm_function* handle) { return required(handle, "function")->function; }

std::vector<Argument> to_arguments(const fusemm_argument* given, std::size_t count) {
  std::vector<Argument> arguments;
  arguments.reserve(count);
  for (const fusemm_argument& argument : required_items(given, count, "arguments")) {
    arguments.push_back(naming([&] { return text("argument {} ", arguments.size()); },
                               [&] {
                                 return argument.tensor != nullptr ? Argument(view_of(*argument.tensor))
                                                                   : Argument(argument.scalar);
                               }));
  }
  return arguments;
}

std::vector<TensorView> to_results(const DLTensor* given, std::size_t count) {
  std::vector<TensorView> results;
  results.reserve(count);
  for (const DLTensor& result : required_items(given, count, "results")) {
    results.push_back(
        naming([&] { return text("output {} ", results.size()); }, [&] { return view_of(result); }));
  }
  return results;
}

}  // namespace

extern "C" {

const char* fusemm_last_error(void) { return last_error.data(); }

void fusemm_set_interrupt_check(int (*check)(void)) { set_interrupt_check(check); }

fusemm_status fusemm_parse(const char* program, const char* const* options, fusemm_function** function) {
  return guarded([&] {
    *required(function, "function") = nullptr;
    Options parsed;
    for (; options != nullptr && options[0] != nullptr; options += 2) {
      set_option(parsed, options[0], required(options[1], text("the value of option '{}'", options[0])));
    }
    *function = new fusemm_function{parse(required(program, "program"), parsed)};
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
    for (std::size_t index = 0; index < written.size(); ++index) {
      written[index] = {to_dlpack(found[index].dtype), found[index].shape.size(), {}};
      std::copy(found[index].shape.begin(), found[index].shape.end(), written[index].shape);
    }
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
    const CallOptions options =
        call ? CallOptions{call->stream, call->workspace, call->workspace_bytes} : CallOptions{};
    function_of(function)(to_arguments(arguments, argument_count), to_results(results, result_count),
                          options);
  });
}

}  // extern "C"

}  // namespace fusemm::api
