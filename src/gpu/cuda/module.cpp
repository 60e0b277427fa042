#include "gpu/cuda/module.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <mutex>
#include <utility>

#include "cache/claim.hpp"
#include "cache/store.hpp"
#include "core/counters.hpp"
#include "core/interrupt.hpp"
#include "core/log.hpp"
#include "gpu/cuda/device.hpp"
#include "gpu/cuda/nvrtc.hpp"

namespace fusemm::cuda {
namespace {

struct Module {
  std::mutex mutex;
  Handle handle = nullptr;
  std::map<std::string, int> shared_bytes;  ///< By kernel: the most that any of its launches takes.
};

Module& module_entry(int device, const std::string& source) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, Module> modules;
  const std::lock_guard lock(mutex);
  return modules[{device, cache::digest(source)}];
}

std::optional<std::string> stored_binary(const std::string& key) {
  std::optional<std::string> binary = cache::binaries().find(key);
  if (binary) ++counters.cache_hits;
  return binary;
}

}  // namespace

std::string binary_of(const std::string& source, const std::string& name, int capability) {
  const std::string key = binary_key(source, capability);
  if (auto binary = stored_binary(key)) return std::move(*binary);
  const cache::Claim claim(key);
  if (auto binary = stored_binary(key)) return std::move(*binary);

  const auto start = std::chrono::steady_clock::now();
  Compiled compiled = compile(source, capability);
  const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
  ++counters.compiles;
  log_line(text("compiled {} for sm_{} in {:.2f} s: no cache had it", name, capability, seconds.count()));
  cache::binaries().store(key, compiled.binary);
  return std::move(compiled.binary);
}

Handle load_kernel(int device, const std::string& source, const std::string& name, int shared_bytes) {
  constexpr int kMaxDynamicSharedBytes = 8;
  Module& module = module_entry(device, source);
  const auto lock = lock_unless_interrupted(module.mutex);
  const DeviceScope scope(device);
  const RelaxedCapture relaxed;
  if (module.handle == nullptr) {
    const std::string binary = binary_of(source, name, gpu_of(device).capability);
    check(driver().load_library(&module.handle, binary.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
          "load a kernel");
  }
  Handle kernel = nullptr;
  check(driver().get_kernel(&kernel, module.handle, name.c_str()), "find a kernel");
  // Else the driver would put off loading until the first launch.
  Handle function = nullptr;
  check(driver().function_in_context(&function, kernel), "load a kernel");
  int& allowed = module.shared_bytes[name];
  allowed = std::max(allowed, shared_bytes);
  check(driver().set_kernel_attribute(kMaxDynamicSharedBytes, allowed, kernel, device),
        "give a kernel its shared memory");
  return kernel;
}

}  // namespace fusemm::cuda
