#include "ir/arguments.hpp"

#include <algorithm>
#include <array>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"

namespace fusemm::ir {
namespace {

constexpr std::string_view kVariadic = "...";

std::vector<std::string_view> spellings_of(std::string_view parameter) {
  return split(parameter.substr(0, parameter.find(kVariadic)), "|");
}

std::string_view first_spelling(std::string_view parameter) { return spellings_of(parameter).front(); }

/// Libraries pass these along to any function, and they ask for nothing.
bool is_neutral(std::string_view keyword, const Term& term) {
  if (keyword == "out") return std::holds_alternative<None>(term);
  return keyword == "inplace" && std::holds_alternative<bool>(term) && !std::get<bool>(term);
}

}  // namespace

std::optional<Value> as_value(const Term& term) {
  if (const auto* value = std::get_if<Value>(&term)) return *value;
  if (const auto* truth = std::get_if<bool>(&term)) return Value(*truth);
  if (const auto* integer = std::get_if<std::int64_t>(&term)) return Value(*integer);
  if (const auto* real = std::get_if<double>(&term)) return Value(*real);
  return std::nullopt;
}

Term as_term(const Value& value) {
  const auto literal = literal_of(value);
  if (!literal || !is_weak(value)) return value;
  if (value.dtype() == DType::boolean) return literal->integer != 0;
  return is_floating(value.dtype()) ? Term(literal->real) : Term(literal->integer);
}

std::string_view kind_name(const Term& term) {
  constexpr std::array<std::string_view, std::variant_size_v<Term>> kNames = {
      "None",   "a bool",   "an integer",         "a float",          "a string",
      "a type", "a tensor", "a list of integers", "a list of tensors"};
  const auto* value = std::get_if<Value>(&term);
  return value != nullptr && is_weak(*value) ? "a run-time scalar" : kNames.at(term.index());
}

std::optional<DType> dtype_named(std::string_view name) {
  static constexpr std::pair<std::string_view, DType> kAliases[] = {
      {"float8_e4m3fn", DType::e4m3}, {"float8_e5m2", DType::e5m2}, {"float16", DType::f16},
      {"bfloat16", DType::bf16},      {"float32", DType::f32},      {"float64", DType::f64}};
  for (const auto& [alias, dtype] : kAliases) {
    if (name == alias) return dtype;
  }
  for (int code = 0; code <= static_cast<int>(DType::f64); ++code) {
    if (name == to_string(static_cast<DType>(code))) return static_cast<DType>(code);
  }
  return std::nullopt;
}

BoundArguments::BoundArguments(std::string_view function, std::string_view parameters,
                               const std::vector<Term>& positional, const Keywords& keywords)
    : function_(function), parameters_(split(parameters, " ")) {
  const auto star = std::find(parameters_.begin(), parameters_.end(), "*");
  const auto count = static_cast<std::size_t>(star - parameters_.begin());
  if (star != parameters_.end()) parameters_.erase(star);
  bind_positional(count, positional);
  std::vector<bool> bound(terms_.size(), true);
  bound.resize(parameters_.size());
  terms_.resize(parameters_.size());
  for (const auto& [keyword, term] : keywords) {
    if (!is_neutral(keyword, term)) bind_keyword(keyword, term, bound);
  }
}

void BoundArguments::bind_positional(std::size_t count, const std::vector<Term>& positional) {
  terms_ = positional;
  if (terms_.size() <= count) return;
  if (!parameters_.at(count - 1).ends_with(kVariadic)) {
    throw InvalidArgument(
        text("{} takes at most {} positional arguments, not {}", function_, count, terms_.size()));
  }
  const auto last = static_cast<int>(count - 1);
  const bool are_tensors = is<Value>(last) && !is_weak(value(last));
  Integers integers;
  Values tensors;
  for (std::size_t index = last; index < positional.size(); ++index) {
    terms_[last] = positional[index];
    are_tensors ? tensors.push_back(value(last)) : integers.push_back(integer(last));
  }
  terms_.resize(count);
  terms_[last] = are_tensors ? Term(tensors) : Term(integers);
}

void BoundArguments::bind_keyword(const std::string& keyword, const Term& term, std::vector<bool>& bound) {
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const auto spellings = spellings_of(parameters_[index]);
    if (std::find(spellings.begin(), spellings.end(), keyword) == spellings.end()) continue;
    if (bound[index]) throw InvalidArgument(text("{} got '{}' twice", function_, spellings.front()));
    bound[index] = true;
    terms_[index] = term;
    return;
  }
  throw Unsupported(text("{} does not take '{}': its parameters are {}", function_, keyword,
                         join(parameters_, ", ", first_spelling)));
}

void BoundArguments::refuse(int index, std::string_view wanted) const {
  const std::string_view name = first_spelling(parameters_.at(index));
  if (!has(index)) throw InvalidArgument(text("{} needs '{}', {}", function_, name, wanted));
  throw InvalidArgument(
      text("{}: '{}' must be {}, not {}", function_, name, wanted, kind_name(terms_.at(index))));
}

Value BoundArguments::value(int index) const {
  if (const auto found = as_value(terms_.at(index))) return *found;
  refuse(index, "a tensor or a number");
}

std::optional<Value> BoundArguments::optional_value(int index) const {
  return has(index) ? std::optional(value(index)) : std::nullopt;
}

Values BoundArguments::values(int index) const {
  if (is<Values>(index)) return std::get<Values>(terms_.at(index));
  if (!is<Integers>(index)) refuse(index, "a list of tensors");
  const auto& numbers = std::get<Integers>(terms_.at(index));
  return {numbers.begin(), numbers.end()};
}

std::int64_t BoundArguments::integer(int index) const {
  if (!is<std::int64_t>(index)) refuse(index, "an integer");
  return std::get<std::int64_t>(terms_.at(index));
}

std::optional<std::int64_t> BoundArguments::optional_integer(int index) const {
  return has(index) ? std::optional(integer(index)) : std::nullopt;
}

double BoundArguments::real(int index, double fallback) const {
  if (is<double>(index)) return std::get<double>(terms_.at(index));
  if (has(index) && !is<std::int64_t>(index)) refuse(index, "a constant number");
  return has(index) ? static_cast<double>(integer(index)) : fallback;
}

Integers BoundArguments::integers(int index) const {
  if (is<Integers>(index)) return std::get<Integers>(terms_.at(index));
  if (is<std::int64_t>(index)) return {integer(index)};
  if (is<Values>(index) && values(index).empty()) return {};
  refuse(index, "an integer or a list of them");
}

Dims BoundArguments::axes(int index) const {
  if (!has(index)) return {};
  const Dims found = dims(index);
  if (found.empty()) {
    throw Unsupported(text(
        "{}: an empty list of axes means all to PyTorch and none to NumPy: give None for all", function_));
  }
  return found;
}

bool BoundArguments::flag(int index) const {
  if (has(index) && !is<bool>(index)) refuse(index, "True or False");
  return has(index) && std::get<bool>(terms_.at(index));
}

std::string BoundArguments::word(int index) const {
  if (!is<std::string>(index)) refuse(index, "a string");
  return std::get<std::string>(terms_.at(index));
}

DType BoundArguments::dtype(int index) const {
  if (is<DType>(index)) return std::get<DType>(terms_.at(index));
  if (is<Value>(index)) return value(index).dtype();
  if (!is<std::string>(index)) refuse(index, "a type");
  const auto named = dtype_named(word(index));
  return named ? *named : parse_dtype(word(index));
}

}  // namespace fusemm::ir
