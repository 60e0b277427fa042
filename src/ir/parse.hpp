// Reads the text form.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "ir/vocabulary.hpp"

namespace fusemm::ir {

inline constexpr std::size_t kMaxTextBytes = std::size_t{1} << 20;
inline constexpr int kMaxNesting = 256;

struct Syntax;

/// A checked program that knows no shapes yet. It is immutable, and cheap to copy.
class ParsedProgram {
 public:
  /// Throws InvalidArgument, or Unsupported for an unknown function. Errors give the line and column.
  explicit ParsedProgram(std::string_view source);

  /// The free names, in order of first use.
  [[nodiscard]] const std::vector<std::string>& argument_names() const;

  /// The results, for one term per argument: a Builder's values, or integers, bools and strings.
  [[nodiscard]] Values evaluate(const std::vector<Term>& arguments) const;

 private:
  std::shared_ptr<const Syntax> syntax_;
};

}  // namespace fusemm::ir
