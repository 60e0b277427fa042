// The two ways to say which axes a contraction pairs: an equation, and lists of axes.
#include <algorithm>
#include <string>

#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"
#include "fusemm/value.hpp"
#include "ir/contraction.hpp"
#include "ir/shapes.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
constexpr std::string_view kEllipsis = "...";
/// The labels of the axes under an ellipsis. Operands take theirs from the end, as they broadcast.
constexpr std::string_view kUnnamedAxes = "01234567";
static_assert(kUnnamedAxes.size() == kMaxRank);

class Equation {
 public:
  Equation(std::string_view written, const std::vector<Value>& values) : written_(written) {
    std::string compact(written);
    std::erase(compact, ' ');
    const std::size_t arrow = compact.find("->");
    const auto terms = split(std::string_view(compact).substr(0, arrow), ",");
    if (terms.size() != values.size())
      refuse(text("it names {} operands, and got {}", terms.size(), values.size()));
    for (const Value& value : values) operands_.push_back({value, labels_of(terms[operands_.size()], value)});
    output_ = arrow == std::string::npos ? implicit_output() : explicit_output(compact.substr(arrow + 2));
  }

  [[nodiscard]] Value result() const { return ir::contract("einsum", operands_, output_); }

 private:
  [[noreturn]] void refuse(std::string_view fault) const {
    throw InvalidArgument(text("einsum '{}': {}", printable(written_), fault));
  }

  /// The term, with `count` unnamed axes in place of its ellipsis.
  [[nodiscard]] std::string expanded(std::string_view term, std::size_t count) const {
    std::string labels(term);
    const std::size_t place = labels.find(kEllipsis);
    if (place != std::string::npos) labels.erase(place, kEllipsis.size());
    if (labels.find_first_not_of(kLetters) != std::string::npos)
      refuse(text("'{}' may have only letters and one '...'", printable(term)));
    return place == std::string::npos ? labels : labels.insert(place, kUnnamedAxes.substr(kMaxRank - count));
  }

  std::string labels_of(std::string_view term, const Value& value) {
    const auto rank = static_cast<std::size_t>(value.rank());
    const std::size_t unnamed = rank - std::min(rank, expanded(term, 0).size());
    std::string labels = expanded(term, unnamed);
    if (labels.size() != rank)
      refuse(text("'{}' must have a label for each axis of shape {}", term, to_string(value.shape())));
    unnamed_count_ = std::max(unnamed_count_, unnamed);
    return labels;
  }

  [[nodiscard]] std::int64_t uses_of(char label) const {
    std::int64_t uses = 0;
    for (const ir::Labelled& operand : operands_) uses += std::ranges::count(operand.labels, label);
    return uses;
  }

  [[nodiscard]] std::string implicit_output() const {
    std::string labels = expanded(kEllipsis, unnamed_count_);
    for (const char letter : kLetters) {
      if (uses_of(letter) == 1) labels.push_back(letter);
    }
    return labels;
  }

  [[nodiscard]] std::string explicit_output(std::string_view term) const {
    std::string labels = expanded(term, unnamed_count_);
    for (const char label : labels) {
      if (uses_of(label) == 0) refuse(text("the output's '{}' is in no operand", label));
      if (std::ranges::count(labels, label) > 1) refuse(text("the output has '{}' twice", label));
    }
    return labels;
  }

  std::string_view written_;
  std::vector<ir::Labelled> operands_;
  std::size_t unnamed_count_ = 0;
  std::string output_;
};

}  // namespace

Value einsum(std::string_view equation, const std::vector<Value>& operands) {
  return Equation(equation, operands).result();
}

Value tensordot(const Value& a, const Value& b, const Dims& axes_of_a, const Dims& axes_of_b) {
  if (axes_of_a.size() != axes_of_b.size()) {
    throw InvalidArgument(
        text("tensordot: axes {} and {} must be as many", to_string(axes_of_a), to_string(axes_of_b)));
  }
  const Dims paired_in_a = ir::axes_in(a.shape(), axes_of_a);
  const Dims paired_in_b = ir::axes_in(b.shape(), axes_of_b);
  const std::string left(kLetters.substr(0, a.rank()));
  std::string right(kLetters.substr(a.rank(), b.rank()));
  std::string output = left + right;
  for (int pair = 0; pair < paired_in_a.size(); ++pair) {
    std::erase(output, left[paired_in_a[pair]]);
    std::erase(output, right[paired_in_b[pair]]);
    right[paired_in_b[pair]] = left[paired_in_a[pair]];
  }
  const Value result = ir::contract("tensordot", {{a, left}, {b, right}}, output);
  // A sum over a broadcast axis has widened an integer.
  return result.dtype() == DType::i64 ? cast(result, ir::common_type(a.dtype(), b.dtype())) : result;
}

}  // namespace fusemm
