#include "gpu/cuda/nvrtc.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "cache/store.hpp"
#include "core/environment.hpp"
#include "core/interrupt.hpp"
#include "gpu/cuda/driver.hpp"
#include "gpu/device/sources.hpp"

namespace fusemm::cuda {
namespace {

struct Nvrtc {
  Library library;
  NvrtcInfo info;

  Status (*version)(int*, int*) = library["nvrtcVersion"];
  const char* (*error_text)(Status) = library["nvrtcGetErrorString"];
  Status (*create)(Handle*, const char*, const char*, int, const char* const*,
                   const char* const*) = library["nvrtcCreateProgram"];
  Status (*destroy)(Handle*) = library["nvrtcDestroyProgram"];
  Status (*compile)(Handle, int, const char* const*) = library["nvrtcCompileProgram"];
  Status (*log_size)(Handle, std::size_t*) = library["nvrtcGetProgramLogSize"];
  Status (*log)(Handle, char*) = library["nvrtcGetProgramLog"];
  Status (*binary_size)(Handle, std::size_t*) = library["nvrtcGetCUBINSize"];
  Status (*binary)(Handle, char*) = library["nvrtcGetCUBIN"];
  Status (*ptx_size)(Handle, std::size_t*) = library["nvrtcGetPTXSize"];
  Status (*ptx)(Handle, char*) = library["nvrtcGetPTX"];
  Status (*target_count)(int*) = library["nvrtcGetNumSupportedArchs"];
  Status (*targets)(int*) = library["nvrtcGetSupportedArchs"];
  /// From NVRTC 12.8 on.
  Status (*ask_whether_to_stop)(Handle, int (*)(void*, void*),
                                void*) = library.optional("nvrtcSetFlowCallback");
};

struct SearchPath {
  std::mutex mutex;
  std::vector<std::string> directories;
};

SearchPath& search_path() {
  static SearchPath path;
  return path;
}

std::optional<Nvrtc> open_nvrtc(const std::string& path) {
  const Library library(path);
  if (!library.is_open()) return std::nullopt;
  const NvrtcInfo found{Library::file_of(library["nvrtcVersion"])};
  Nvrtc nvrtc{library, found};
  nvrtc.version(&nvrtc.info.major, &nvrtc.info.minor);
  int count = 0;
  nvrtc.target_count(&count);
  nvrtc.info.capabilities.resize(count);
  nvrtc.targets(nvrtc.info.capabilities.data());
  // NVRTC opens its builtins by name. Outside the system's folders, that works only if they are loaded.
  const std::string builtins = text("libnvrtc-builtins.so.{}.{}", nvrtc.info.major, nvrtc.info.minor);
  const Library beside(std::filesystem::path(nvrtc.info.path).replace_filename(builtins), RTLD_GLOBAL);
  return nvrtc;
}

std::vector<std::string> nvrtc_directories() {
  const std::lock_guard lock(search_path().mutex);
  std::vector<std::string> directories = search_path().directories;
  directories.emplace_back();
  for (const std::string& root : {environment("CUDA_HOME"), std::string("/usr/local/cuda")}) {
    if (!root.empty()) directories.push_back(root + "/lib64");
  }
  return directories;
}

Nvrtc find_nvrtc() {
  constexpr int kNewest = 13;
  constexpr int kOldest = 12;
  const int driver_major = driver_version() / 1000;
  const int newest = driver_major == 0 ? kNewest : driver_major;
  const std::string advice =
      text("install it with `pip install {}` or the CUDA {} toolkit, or name its file in FUSEMM_NVRTC",
           newest > kOldest ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12", newest);
  if (const std::string named = environment("FUSEMM_NVRTC"); !named.empty()) {
    const std::optional<Nvrtc> nvrtc = open_nvrtc(named);
    if (!nvrtc) throw Unsupported(text("FUSEMM_NVRTC names {}, which cannot be loaded: {}", named, advice));
    if (nvrtc->info.major <= newest || driver_major == 0) return *nvrtc;
    throw Unsupported(text("{} is NVRTC {}, too new for a driver of CUDA {}: update the driver, or {}", named,
                           nvrtc->info.major, newest, advice));
  }
  for (int major = newest; major >= kOldest; --major) {
    for (const std::string& directory : nvrtc_directories()) {
      if (auto nvrtc = open_nvrtc(std::filesystem::path(directory) / text("libnvrtc.so.{}", major)))
        return *nvrtc;
    }
  }
  throw Unsupported(text("there is no NVRTC of CUDA {} or older, as the driver needs: {}", newest, advice));
}

const Nvrtc& nvrtc() {
  static const Nvrtc found = find_nvrtc();
  return found;
}

std::vector<std::string> flags_for(int capability) {
  // device/math.cuh says why multiplies and adds are not contracted.
  std::vector<std::string> flags{"--gpu-architecture=" + target_for(capability, nvrtc_info()),
                                 "--std=c++20",
                                 "--device-as-default-execution-space",
                                 "--fmad=false",
                                 "--disable-warnings",
                                 "--ptxas-options=--verbose"};
  const int version = nvrtc_info().major * 100 + nvrtc_info().minor;
  if (version >= 1204) flags.emplace_back("--minimal");  // Textures and the like take time to declare.
  // NVRTC's own cache would hide the log.
  if (version >= 1209) flags.emplace_back("--no-cache");
  if (const std::string debug = environment("FUSEMM_DEBUG"); !debug.empty() && debug != "0") {
    flags.insert(flags.end(), {"-DFUSEMM_DEBUG", "--generate-line-info"});
  }
  return flags;
}

std::string read_text(Handle program, Status (*get_size)(Handle, std::size_t*),
                      Status (*get)(Handle, char*)) {
  std::size_t size = 0;
  get_size(program, &size);
  std::string bytes(size, '\0');
  get(program, bytes.data());
  return bytes;
}

/// Passes an interrupt of the thread that made it on to NVRTC, which may ask from any thread.
struct InterruptWatch {
  std::thread::id caller = std::this_thread::get_id();
  std::atomic<bool> is_interrupted = false;

  static int must_stop(void* payload, void* /*reserved*/) {
    auto& watch = *static_cast<InterruptWatch*>(payload);
    if (!watch.is_interrupted && std::this_thread::get_id() == watch.caller)
      watch.is_interrupted = fusemm::is_interrupted();
    return watch.is_interrupted ? 1 : 0;
  }
};

Compiled run_nvrtc(const std::string& source, int capability) {
  const Nvrtc& api = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> headers;
  for (const device::EmbeddedSource& header : device::sources()) {
    names.push_back(header.name);
    headers.push_back(header.text);
  }
  const std::vector<std::string> flags = flags_for(capability);
  std::vector<const char*> arguments;
  arguments.reserve(flags.size());
  for (const std::string& flag : flags) arguments.push_back(flag.c_str());

  Handle program = nullptr;
  Status status = api.create(&program, source.c_str(), "kernel.cu", static_cast<int>(names.size()),
                             headers.data(), names.data());
  if (status != 0) throw LaunchError(text("NVRTC did not start: {}", api.error_text(status)));
  const std::unique_ptr<Handle, Status (*)(Handle*)> owner(&program, api.destroy);
  InterruptWatch watch;
  if (api.ask_whether_to_stop != nullptr)
    api.ask_whether_to_stop(program, &InterruptWatch::must_stop, &watch);
  status = api.compile(program, static_cast<int>(arguments.size()), arguments.data());
  if (watch.is_interrupted) throw Interrupted("the call was interrupted while it compiled");
  Compiled compiled{.log = read_text(program, api.log_size, api.log).c_str()};
  if (status != 0) {
    throw LaunchError(text("NVRTC {}.{} could not compile a kernel for sm_{}: {}\n{}", api.info.major,
                           api.info.minor, capability, api.error_text(status), compiled.log));
  }
  const bool is_ptx = target_for(capability, api.info).starts_with("compute");
  compiled.binary =
      is_ptx ? read_text(program, api.ptx_size, api.ptx) : read_text(program, api.binary_size, api.binary);
  return compiled;
}

}  // namespace

void search_for_nvrtc_in(const std::vector<std::string>& directories) {
  const std::lock_guard lock(search_path().mutex);
  search_path().directories = directories;
}

const NvrtcInfo& nvrtc_info() { return nvrtc().info; }

std::string target_for(int capability, const NvrtcInfo& compiler) {
  constexpr int kGeneration = 10;
  const auto knows = [&](int wanted) { return std::ranges::count(compiler.capabilities, wanted) > 0; };
  // Only Hopper's own target has wgmma.
  if (knows(capability)) return text("sm_{}{}", capability, capability == 90 ? "a" : "");
  // Code for the first chip of a generation runs on the others, and PTX on all later chips.
  const int first = capability / kGeneration * kGeneration;
  for (int older = first; older > 0; older -= kGeneration) {
    if (knows(older)) return text("{}_{}", older == first ? "sm" : "compute", older);
  }
  throw Unsupported(text("NVRTC {}.{} cannot compile for compute capability {}.{}: it knows only {}",
                         compiler.major, compiler.minor, capability / kGeneration, capability % kGeneration,
                         join(compiler.capabilities, ", ", [](int known) { return text("sm_{}", known); })));
}

Compiled compile(const std::string& source, int capability) {
  Compiled compiled = run_nvrtc(source, capability);
  // C7517: the assembler has added a wait, to spill accumulators that are in flight. Its wait misses some
  // wgmmas, and sums come out wrong. So the kernel is compiled again with a wait after each wgmma.
  if (compiled.log.find("C7517") == std::string::npos) return compiled;
  return {run_nvrtc("#define FUSEMM_SERIAL_WGMMA\n" + source, capability).binary, compiled.log};
}

std::string binary_key(const std::string& source, int capability) {
  static const std::string headers =
      cache::digest(join(device::sources(), "",
                         [](const device::EmbeddedSource& header) { return std::string_view(header.text); }));
  return text("NVRTC {}.{}\n{}\n{}\n{}", nvrtc_info().major, nvrtc_info().minor,
              join(flags_for(capability), " "), headers, source);
}

}  // namespace fusemm::cuda
