// Binds the terms of a call to a function's parameters, as Python would.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ir/vocabulary.hpp"

namespace fusemm::ir {

/// A number, a bool or a value, as a value.
std::optional<Value> as_value(const Term& term);

/// The inverse: a weak constant as its number, and any other value as itself.
Term as_term(const Value& value);

/// As in "a string", for messages.
std::string_view kind_name(const Term& term);

/// Parameters are read by position. One that is missing, or of the wrong kind, throws InvalidArgument.
class BoundArguments {
 public:
  /// `parameters` are as in "input dim|axis * dtype": bars part spellings, and those after a star take only
  /// keywords. One that ends in "..." takes a list, or all remaining positional integers or tensors.
  BoundArguments(std::string_view function, std::string_view parameters, const std::vector<Term>& positional,
                 const Keywords& keywords);

  /// Whether the parameter was given, and not as None.
  [[nodiscard]] bool has(int index) const { return !is<None>(index); }
  template <class Kind>
  [[nodiscard]] bool is(int index) const {
    return std::holds_alternative<Kind>(terms_.at(index));
  }

  [[nodiscard]] Value value(int index) const;
  [[nodiscard]] Value value(int index, const Value& fallback) const {
    return has(index) ? value(index) : fallback;
  }
  [[nodiscard]] std::optional<Value> optional_value(int index) const;
  [[nodiscard]] Values values(int index) const;
  [[nodiscard]] std::int64_t integer(int index) const;
  [[nodiscard]] std::int64_t integer(int index, std::int64_t fallback) const {
    return has(index) ? integer(index) : fallback;
  }
  [[nodiscard]] std::optional<std::int64_t> optional_integer(int index) const;
  /// An integer or a float that is part of the program.
  [[nodiscard]] double real(int index, double fallback) const;
  /// A list of integers, or just one.
  [[nodiscard]] Integers integers(int index) const;
  [[nodiscard]] Dims dims(int index) const { return Dims(integers(index)); }
  /// As `dims`, but empty, for all axes, where the parameter is missing.
  [[nodiscard]] Dims axes(int index) const;
  /// False where the parameter is missing.
  [[nodiscard]] bool flag(int index) const;
  [[nodiscard]] std::string word(int index) const;
  /// A type, its name, or the type of a tensor.
  [[nodiscard]] DType dtype(int index) const;
  [[nodiscard]] DType dtype(int index, DType fallback) const { return has(index) ? dtype(index) : fallback; }

 private:
  void bind_positional(std::size_t count, const std::vector<Term>& positional);
  void bind_keyword(const std::string& keyword, const Term& term, std::vector<bool>& bound);
  [[noreturn]] void refuse(int index, std::string_view wanted) const;

  std::string_view function_;
  std::vector<std::string_view> parameters_;
  std::vector<Term> terms_;
};

/// The type that this library, PyTorch or NumPy calls `name`.
std::optional<DType> dtype_named(std::string_view name);

}  // namespace fusemm::ir
