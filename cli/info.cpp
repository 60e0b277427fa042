#include "cache/store.hpp"
#include "commands.hpp"
#include "cpu/machine.hpp"
#include "devices.hpp"
#include "gpu/cuda/device.hpp"
#include "gpu/cuda/nvrtc.hpp"
#include "output.hpp"
#include "tune/rig.hpp"

namespace fusemm::cli {
namespace {

/// The library's errors say what to fix, so one takes the place of the answer.
void report(std::string_view label, const std::function<std::string()>& look) {
  std::string answer;
  try {
    answer = look();
  } catch (const Error& error) {
    answer = text("not usable: {}", error.what());
  }
  print(text("{:8}{}\n", label, answer));
}

std::string describe_cpu() {
  const cpu::Machine machine = cpu::this_machine();
  return text("{} (of {}), {} threads", machine.simd.name,
              join(cpu::simd_levels(), ", ", [](const cpu::SimdLevel& level) { return level.name; }),
              machine.threads);
}

std::string describe_gpu(int device) {
  const gpu::Gpu gpu = cuda::gpu_of(device);
  return text("{}, compute capability {}.{}, {} SMs, L2 {} MiB, {}", gpu.name, gpu.capability / 10,
              gpu.capability % 10, gpu.sms, gpu.l2_bytes >> 20,
              gpu.has_wgmma() ? "wgmma"
              : gpu.has_mma() ? "mma"
                              : "no tensor core loop");
}

}  // namespace

void show_info() {
  report("fusemm", [] { return FUSEMM_VERSION; });
  report("cpu", describe_cpu);
  int gpus = 0;
  report("driver", [&] {
    gpus = cuda::device_count();
    return text("CUDA {}.{}", cuda::driver_version() / 1000, cuda::driver_version() % 1000 / 10);
  });
  for (int device = 0; device < gpus; ++device) {
    report(to_string(Device::cuda(device)), [&] { return describe_gpu(device); });
  }
  report("NVRTC", [] {
    search_for_nvrtc_beside_program();
    const cuda::NvrtcInfo& found = cuda::nvrtc_info();
    return text("{}.{}, {}", found.major, found.minor, found.path);
  });
  report("cache", [] {
    cache::binaries().check_writable();
    return cache::root();
  });
}

}  // namespace fusemm::cli
