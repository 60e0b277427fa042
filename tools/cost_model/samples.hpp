// Timings as lines of text, with tabs between the fields:
//
//   gpu      name, capability, SMs, bytes of L2, bytes of memory in a nanosecond
//   problem  type, precision, quantized arguments, shapes, program
//   timing   microseconds, config
#pragma once

#include <iosfwd>
#include <string>
#include <vector>

#include "gpu/plan/planner.hpp"

namespace fusemm::cost_model {

/// An argument of int32, which a shape gives as "128:ends:4096" or "4096:places:512".
struct IndexArgument {
  std::size_t position = 0;
  std::int64_t count = 0;
  bool holds_ends = false;
  std::int64_t extent = 0;  ///< Of the axis that it splits or indexes.
};

/// A program with one product at most.
struct Workload {
  std::string dtype;
  std::string precision;
  std::string quantized;  ///< As in "1:int4:128", or "-".
  std::string shapes;     ///< As in "16x4096 1024x4096", in the order of the program's names.
  std::string program;

  [[nodiscard]] lower::Problem problem() const;
  [[nodiscard]] std::vector<IndexArgument> indices() const;
  /// With every choice that `config` leaves out at its plainest, or derived by rule.
  [[nodiscard]] Options options(const Config& config = {}) const;
};

struct Timing {
  double microseconds = 0;
  Config config;
};

struct Sample {
  gpu::Gpu gpu;
  Workload workload;
  std::vector<Timing> timings;
};

std::vector<Sample> read_samples(std::istream& lines);
std::string line_of(const gpu::Gpu& gpu);
std::string line_of(const Workload& workload);
std::string line_of(const Timing& timing);

// The commands.

void draw(int count, unsigned seed);
void collect(const std::vector<Sample>& samples);
/// Starts from the values in the file at `path`, which is cost_constants.hpp, and rewrites them.
void fit(const std::vector<Sample>& samples, const std::string& path);
/// Prints what those values predict beside each timing.
void check(const std::vector<Sample>& samples, const std::string& path);

}  // namespace fusemm::cost_model
