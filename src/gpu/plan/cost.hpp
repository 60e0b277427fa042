#pragma once

#include "gpu/plan/gpu.hpp"
#include "gpu/plan/launch.hpp"

namespace fusemm::gpu {

/// How long the launch takes on `sms` SMs, with its folds, when its inputs are not in the cache.
double estimate_ns(const Launch& launch, const Gpu& gpu, int sms);

// What the main loops' own costs share.

/// The f32 lanes of an SM.
inline constexpr double kLanes = 128;

inline double real(std::int64_t count) { return static_cast<double>(count); }
/// A maximum with a rounded corner: two limits that are both near slow each other down.
double blend(double a, double b);
/// The cycles of one K step at the peak rate.
double multiply_cycles(const Launch& launch, const Gpu& gpu);
/// The cycles of one K step of vectors. Narrow accesses take as many instructions as wide ones.
double copy_cycles(const OperandLoaders& operand);
/// The cycles of one K step of codes, in f32.
double decoding_cycles(const tile::Shape& shape, const Gpu& gpu);

}  // namespace fusemm::gpu
