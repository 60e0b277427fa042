// The rows of the vocabulary. Each kind of operation has a table, in the file of its name.
#pragma once

#include <span>
#include <string_view>

#include "ir/arguments.hpp"

namespace fusemm::ir {

using Args = const BoundArguments&;

struct Builtin {
  std::string_view names;
  std::string_view parameters;  ///< See BoundArguments.
  Outcome (*build)(Args);
};

using Builtins = std::span<const Builtin>;

Builtins source_builtins();
Builtins product_builtins();
Builtins arithmetic_builtins();
Builtins function_builtins();
Builtins reduction_builtins();
Builtins norm_builtins();
Builtins loss_builtins();
Builtins indexing_builtins();
Builtins layout_builtins();
Builtins arrangement_builtins();

inline constexpr std::string_view kOne = "input|x";
inline constexpr std::string_view kTwo = "input|x1 other|x2";

// Each of these fits one shape of function to a table.

#define FUSEMM_BUILD(...) [](Args a) -> Outcome { return __VA_ARGS__; }

template <Value (*function)(const Value&)>
Outcome of_one(Args a) {
  return function(a.value(0));
}

template <Value (*function)(const Value&, const Value&)>
Outcome of_two(Args a) {
  return function(a.value(0), a.value(1));
}

/// The first parameter, cast to the type that the parameter `dtype` names, if it is given.
inline Value operand_as(Args a, int dtype) {
  return a.has(dtype) ? cast(a.value(0), a.dtype(dtype)) : a.value(0);
}

inline Value itself(const Value& x) { return x; }

}  // namespace fusemm::ir
