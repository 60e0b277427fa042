#include "gpu/cuda/driver.hpp"
#include "gpu/cuda/fault.hpp"

namespace fusemm::cuda {
namespace {

constexpr const char* kDriverFile = "libcuda.so.1";

std::string describe_status(const Driver& loaded, Status status) {
  constexpr Status kNotInitialized = 3;
  const char* description = nullptr;
  loaded.error_text(status, &description);
  return text(
      "{} (CUDA error {}){}", description != nullptr ? description : "unknown error", status,
      status == kNotInitialized ? "; a forked child cannot use a GPU that its parent has started" : "");
}

Driver start_driver() {
  const Library library(kDriverFile);
  if (!library.is_open()) throw Unsupported(text("there is no {}: install NVIDIA's driver", kDriverFile));
  Driver loaded{library};
  if (const Status status = loaded.init(0); status != 0) {
    throw Unsupported(text("the CUDA driver did not start: {}", describe_status(loaded, status)));
  }
  return loaded;
}

}  // namespace

const Driver& driver() {
  static const Driver loaded = start_driver();
  return loaded;
}

void check(Status status, std::string_view action) {
  if (status == 0) return;
  const std::string fault = describe_fault();
  throw LaunchError(text("could not {}: {}{}{}", action, describe_status(driver(), status),
                         fault.empty() ? "" : "; ", fault));
}

int driver_version() {
  const Library library(kDriverFile);
  if (!library.is_open()) return 0;
  Status (*const get_version)(int*) = library["cuDriverGetVersion"];
  int version = 0;
  get_version(&version);
  return version;
}

}  // namespace fusemm::cuda
