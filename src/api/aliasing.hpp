// The rules on shared memory. Each check throws InvalidArgument, and takes tensors that are not empty.
#pragma once

#include <cstddef>

#include "api/operands.hpp"
#include "lower/step.hpp"

namespace fusemm::api {

/// The elements of an output have an address each.
void check_distinct_elements(const Operands& operands, std::size_t output);

/// An output shares no byte with another output. It shares bytes with an argument only if the steps read
/// them as a side input, either where they write them or in an earlier step.
void check_sharing(const Operands& operands, std::size_t output, std::size_t other,
                   const lower::Pipeline& pipeline);

/// An output shares no byte with an argument, for a launch that was not prepared to work in place.
void check_apart_as_prepared(const Operands& operands, std::size_t output, std::size_t argument);

/// The workspace shares no byte with an operand.
void check_apart(const Operands& operands, std::size_t operand, const void* workspace, std::size_t bytes);

/// An output that updates `argument` is that very tensor.
void check_update(const Operands& operands, std::size_t output, std::size_t argument);

/// An updated argument shares no byte with another argument.
void check_apart_from_update(const Operands& operands, std::size_t updated, std::size_t other);

}  // namespace fusemm::api
