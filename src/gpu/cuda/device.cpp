#include "gpu/cuda/device.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <vector>

namespace fusemm::cuda {
namespace {

enum class Attribute : int {
  sms = 16,
  memory_kilohertz = 36,
  memory_bus_bits = 37,
  l2_bytes = 38,
  major = 75,
  minor = 76,
  block_shared_bytes = 97,
};

void check_device(int device) {
  if (device >= 0 && device < device_count()) return;
  throw InvalidArgument(text("there is no cuda:{}: this process sees {} GPUs", device, device_count()));
}

/// Null until it has been started.
std::atomic<Handle>& known_primary_context(int device) {
  // Never destroyed, as memory may be freed while the process exits.
  static auto& contexts = *new std::vector<std::atomic<Handle>>(device_count());
  check_device(device);
  return contexts[device];
}

bool is_current(int device) {
  int current = 0;
  return driver().current_device(&current) == 0 && current == device;
}

/// Null, the legacy stream or the thread's own.
bool is_default_stream(Handle stream) { return reinterpret_cast<std::uintptr_t>(stream) <= 2; }

gpu::Gpu query_gpu(int device) {
  const auto read = [&](Attribute attribute) {
    int value = 0;
    check(driver().device_attribute(&value, static_cast<int>(attribute), device), "query the GPU");
    return value;
  };
  gpu::Gpu gpu = gpu::typical_gpu(read(Attribute::major) * 10 + read(Attribute::minor));
  std::array<char, 256> name{};
  check(driver().device_name(name.data(), name.size() - 1, device), "query the GPU");
  gpu.name = name.data();
  gpu.sms = read(Attribute::sms);
  gpu.block_shared_bytes = read(Attribute::block_shared_bytes);
  gpu.l2_bytes = read(Attribute::l2_bytes);
  // Two transfers a cycle, of which a stream of reads gets nine tenths.
  const double peak = 2e-6 * read(Attribute::memory_kilohertz) * read(Attribute::memory_bus_bits) / 8;
  if (peak > 0) gpu.memory_bytes_per_ns = 0.9 * peak;
  return gpu;
}

// Every new shape asks, and some attributes are slow to read.
const gpu::Gpu& whole_gpu(int device) {
  static auto& known = *new std::vector<std::atomic<const gpu::Gpu*>>(device_count());
  check_device(device);
  if (known[device].load() == nullptr) {
    auto gpu = std::make_unique<const gpu::Gpu>(query_gpu(device));
    const gpu::Gpu* none = nullptr;
    if (known[device].compare_exchange_strong(none, gpu.get())) static_cast<void>(gpu.release());
  }
  return *known[device].load();
}

}  // namespace

int device_count() {
  static const int count = [] {
    int found = 0;
    check(driver().device_count(&found), "count the GPUs");
    return found;
  }();
  return count;
}

Partition partition_of(int device, Handle stream) {
  constexpr int kSmResource = 1;
  const Handle primary = known_primary_context(device).load();
  Handle context = nullptr;
  // A new thread has no context. To ask for its default stream's is an error, which compute-sanitizer
  // reports.
  const auto status = is_default_stream(stream) ? driver().current_context(&context)
                                                : driver().stream_context(stream, &context);
  if (status != 0 || context == nullptr || context == primary) return {};
  if (driver().context_resource == nullptr || (is_default_stream(stream) && !is_current(device))) return {};
  const RelaxedCapture relaxed;
  SmResource sms;
  if (driver().context_resource(context, &sms, kSmResource) != 0) return {};
  const auto count = static_cast<int>(sms.count);
  if (count == 0 || count >= whole_gpu(device).sms) return {};
  // However a GPU is split, its SMs stay in pairs.
  return {count, std::max(static_cast<int>(sms.coscheduled), 2)};
}

gpu::Gpu gpu_of(int device, Partition partition) {
  gpu::Gpu gpu = whole_gpu(device);
  if (partition.is_whole()) return gpu;
  gpu.sms = partition.sms;
  gpu.largest_cluster = partition.largest_cluster;
  return gpu;
}

Handle primary_context(int device) {
  std::atomic<Handle>& known = known_primary_context(device);
  Handle context = known.load();
  if (context == nullptr) {
    check(driver().retain_context(&context, device), "start the GPU");
    known.store(context);
  }
  return context;
}

DeviceScope::DeviceScope(int device, Context context) {
  Handle current = nullptr;
  check(driver().current_context(&current), "find the current GPU");
  if (current == primary_context(device)) return;
  if (context == Context::callers && current != nullptr && is_current(device)) return;
  check(driver().push_context(primary_context(device)), "select the GPU");
  pushed_ = true;
}

DeviceScope::~DeviceScope() {
  Handle popped = nullptr;
  if (pushed_) driver().pop_context(&popped);
}

bool is_capturing(int device, Handle stream) {
  const DeviceScope scope(device);
  int status = 0;
  // The default stream answers with an error while a stream that it waits for is captured.
  return driver().capture_status(stream, &status) != 0 || status != 0;
}

}  // namespace fusemm::cuda
