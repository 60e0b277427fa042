#include "core/log.hpp"

#include <unistd.h>

#include <cstdio>

#include "core/environment.hpp"
#include "core/text.hpp"

namespace fusemm {

bool logging() {
  static const bool is_on = !environment("FUSEMM_LOG").empty() && environment("FUSEMM_LOG") != "0";
  return is_on;
}

void log_line(std::string_view line) {
  if (logging()) std::fputs(text("fusemm[{}]: {}\n", getpid(), line).c_str(), stderr);
}

}  // namespace fusemm
