#include "devices.hpp"

#include <filesystem>

#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"
#include "gpu/cuda/device.hpp"
#include "gpu/cuda/nvrtc.hpp"

namespace fusemm::cli {
namespace {

bool has_gpu() {
  try {
    return cuda::device_count() > 0;
  } catch (const Error&) {
    return false;
  }
}

Device parse_device(std::string_view name) {
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda();
  const std::optional<int> index = name.starts_with("cuda:") ? to_number<int>(name.substr(5)) : std::nullopt;
  if (!index)
    throw InvalidArgument(text("unknown device '{}': the known ones are cpu, cuda and cuda:N", name));
  return Device::cuda(*index);
}

}  // namespace

void search_for_nvrtc_beside_program() {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  std::vector<fs::path> sites = {prefix};
  for (const fs::directory_entry& entry : fs::directory_iterator(prefix / "lib", ignored)) {
    if (!entry.path().filename().string().starts_with("python")) continue;
    sites.insert(sites.end(), {entry.path() / "site-packages", entry.path() / "dist-packages"});
  }
  std::vector<std::string> folders;
  for (const fs::path& site : sites) {
    for (const char* folder : {"nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"}) {
      if (fs::is_directory(site / folder, ignored)) folders.push_back(site / folder);
    }
  }
  cuda::search_for_nvrtc_in(folders);
}

Device choose_device(std::string_view name, const Options& options) {
  const Device device = !name.empty()                           ? parse_device(name)
                        : options.platform.empty() && has_gpu() ? Device::cuda()
                                                                : Device::cpu();
  if (device.kind == Device::Kind::cuda) search_for_nvrtc_beside_program();
  return device;
}

std::optional<gpu::Gpu> gpu_of(Device device, const Options& options) {
  return device.kind == Device::Kind::cuda ? cuda::gpu_of(device.index) : gpu::find_gpu(options.platform);
}

}  // namespace fusemm::cli
