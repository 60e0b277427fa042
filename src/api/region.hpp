// Whether strided pieces of memory share a byte.
#pragma once

#include <cstdint>

#include "fusemm/tensor.hpp"
#include "lower/step.hpp"

namespace fusemm::api {

/// Elements at `address` plus any sum of a multiple of each stride, below its extent. None is empty, and
/// every address and offset is below 2^60.
struct StridedRegion {
  std::int64_t address = 0;
  std::int64_t element_bytes = 1;
  lower::Digits axes;  ///< Strides count elements.
};

StridedRegion region_of(const TensorView& view);
/// What an access touches of the buffer at `base`.
StridedRegion region_of(const lower::Access& access, const void* base);

/// The question is NP-complete, so the search is bounded. Views made by slicing never reach the bound.
enum class Overlap : std::uint8_t { no, yes, undecided };

Overlap overlap(const StridedRegion& a, const StridedRegion& b);
/// Whether two of its elements have one address.
Overlap self_overlap(const StridedRegion& region);

}  // namespace fusemm::api
