// Quantized operands in the main loops.
#pragma once

#include "gpu/plan/gpu.hpp"
#include "gpu/plan/launch.hpp"
#include "lower/lower.hpp"

namespace fusemm::gpu {

/// The depth of a step that decodes, on tensor cores.
inline constexpr int kDecodedDepth = 128;

/// As lower::Limits::decodes.
bool decodes(const Gpu& gpu, const lower::OperandType& left, const lower::OperandType& right);

/// Fills in the codes of a work whose operands are the product's.
void read_codings(Work& work, const lower::Product& product);

/// Sets the launch's Shape::decoding, and adds its tables. Throws a Rejection if the codes are on the right.
void add_decoding(Launch& launch);

}  // namespace fusemm::gpu
