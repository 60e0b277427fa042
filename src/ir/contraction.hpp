// Sums of products over labelled axes, as matrix products.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "fusemm/value.hpp"

namespace fusemm::ir {

/// A tensor, with one ASCII character for each axis.
struct Labelled {
  Value value;
  std::string labels;
};

/// The product of the operands, summed over every label that `output` lacks. An operand that repeats a label
/// gives its diagonal, and sizes of 1 broadcast. `output` has distinct labels, all from the operands.
/// `function` is for messages.
Value contract(std::string_view function, std::vector<Labelled> operands, const std::string& output);

}  // namespace fusemm::ir
