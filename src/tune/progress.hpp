#pragma once

#include <string_view>

#include "core/stopwatch.hpp"

namespace fusemm::tune {

/// A bar on standard error, if that is a terminal and the work takes a while. It leaves no trace.
class Progress {
 public:
  Progress();
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void show(std::string_view phase, double done, double total);

 private:
  Stopwatch stopwatch_;
  bool is_wanted_;
  bool is_drawn_ = false;
};

}  // namespace fusemm::tune
