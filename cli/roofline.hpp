// The least that a call must compute and move.
#pragma once

#include <optional>
#include <string>

#include "call.hpp"

namespace fusemm::cli {

struct Roofline {
  double operations = 0;  ///< Two for each multiply-add of a product.
  double bytes = 0;       ///< Each argument and result once.
  /// At a GPU's peak rates. Both are 0 for a chip whose peaks are not known.
  double compute_microseconds = 0;
  double memory_microseconds = 0;
};

Roofline roofline_of(const ProgramCall& call);

/// A line or two.
std::string describe(const Roofline& roofline);

}  // namespace fusemm::cli
