// Turns a problem with quantized arguments into one that the sweep can take.
#pragma once

#include "lower/lower.hpp"

namespace fusemm::lower {

/// Puts arithmetic on codes and scales in place of each use of a quantized argument, but for the operands
/// that a main loop will decode. For those, it gives the argument strides that count codes.
void spell_out_decoding(Problem& problem, const Limits& limits);

}  // namespace fusemm::lower
