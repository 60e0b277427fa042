#include "api/backends.hpp"

#include <cstdlib>

#include "core/config_text.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "cuda/nvrtc.hpp"
#include "fusemm/error.hpp"
#include "model/backend.hpp"
#include "npu/chip.hpp"

namespace fusemm::api {
namespace {

Strategy default_strategy() {
  const char* name = std::getenv("FUSEMM_STRATEGY");
  if (name == nullptr || *name == '\0') return Strategy::automatic;
  return naming([] { return text("FUSEMM_STRATEGY: "); }, [&] { return parse_strategy(name); });
}

bool is_modelled(const Options& options, Device device) {
  return device.kind == Device::Kind::cpu && !options.platform.empty();
}

}  // namespace

Options resolve(Options options) {
  if (!options.strategy) options.strategy = default_strategy();
  if (options.level < 1 || options.level > 3) {
    throw InvalidArgument(text("unknown level {}: the known ones are 1, 2, 3", options.level));
  }
  if (options.max_sms < 0) {
    throw InvalidArgument(text("max_sms is {}: it must be positive, or 0 for all", options.max_sms));
  }
  check_config(options.config);
  if (options.backend == Backend::model && options.platform.empty()) options.platform = "h100";
  model::check_platform(options);
  return options;
}

std::unique_ptr<plan::Kernel> make_kernel(const lower::Problem& problem, const Options& options,
                                          Device device, cuda::Partition partition) {
  if (is_modelled(options, device)) return model::make_kernel(problem, options);
  if (options.backend == Backend::model) {
    throw InvalidArgument(text("backend 'model' takes host tensors, but these are on {}", to_string(device)));
  }
  if (npu::find_chip(options.platform)) {
    throw InvalidArgument(
        text("platform '{}' takes host tensors, but these are on {}", options.platform, to_string(device)));
  }
  if (device.kind == Device::Kind::cuda) return cuda::make_kernel(problem, options, device.index, partition);
  return cpu::make_kernel(problem, options);
}

void check_runnable(const Options& options, Device device) {
  if (!is_modelled(options, device) || options.backend == Backend::model) return;
  throw InvalidArgument(
      text("platform '{}' can plan for host tensors but not run them: move them to the device, "
           "or set backend to 'model'",
           options.platform));
}

void search_for_nvrtc_in(const std::vector<std::string>& directories) {
  cuda::search_for_nvrtc_in(directories);
}

}  // namespace fusemm::api
