#include "cpu/machine.hpp"

#include <algorithm>
#include <array>
#include <fstream>
#include <vector>
#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "core/environment.hpp"
#include "core/text.hpp"
#include "cpu/threads.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cpu {
namespace {

constexpr std::array<std::string_view, 9> kLevelNames = {
    "portable", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx", "neon", "neon_dot"};

#if defined(__x86_64__)

/// Of CPUID's leaf 7. Not every compiler has names for its later bits.
struct ExtendedFeatures {
  explicit ExtendedFeatures(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has_bit(unsigned word, int bit) { return (word >> bit & 1) != 0; }

/// Linux ends a process that uses AMX without asking. It may say no, as when a signal stack is too small.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;
  const unsigned edx = ExtendedFeatures(0).edx;
  const bool has_bf16_and_int8 = has_bit(edx, 22) && has_bit(edx, 25);
  return has_bf16_and_int8 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

std::vector<SimdLevel> detect_levels() {
  std::vector<SimdLevel> levels = {{"portable", &simd::kPortable}};
  const auto add = [&](bool is_present, const SimdLevel& level) {
    if (is_present) levels.push_back(level);
    return is_present;
  };
  // Every processor with AVX2 and FMA has F16C, and every one with AVX-512 BW has CD.
  __builtin_cpu_init();
  if (!add(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), {"avx2", &simd::kAvx2}))
    return levels;
  const unsigned later = ExtendedFeatures(1).eax;
  add(has_bit(later, 4), {"avx2_vnni", &simd::kAvx2Vnni, "avx2"});
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl");
  if (!add(has_avx512, {"avx512", &simd::kAvx512}) ||
      !add(__builtin_cpu_supports("avx512vnni"), {"avx512_vnni", &simd::kAvx512Vnni, "avx512"}) ||
      !add(has_bit(later, 5), {"avx512_bf16", &simd::kAvx512Bf16, "avx512"})) {
    return levels;
  }
  // Intel's vectors multiply bf16 more slowly than f32.
  if (__builtin_cpu_is("intel")) std::iter_swap(levels.end() - 2, levels.end() - 1);
  return levels;
}

#else

std::vector<SimdLevel> detect_levels() {
  std::vector<SimdLevel> levels = {{"portable", &simd::kPortable}};
#if defined(__aarch64__)
  levels.push_back({"neon", &simd::kNeon});
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) levels.push_back({"neon_dot", &simd::kNeonDot, "neon"});
#endif
  return levels;
}

#endif

/// All but AMX, which has to be asked for.
const std::vector<SimdLevel>& vector_levels() {
  static const std::vector<SimdLevel> levels = detect_levels();
  return levels;
}

const SimdLevel* level_named(std::string_view name, std::span<const SimdLevel> levels) {
  const auto found = std::ranges::find(levels, name, &SimdLevel::name);
  return found != levels.end() ? &*found : nullptr;
}

/// Linux lists the caches on every architecture. Where it does not, the defaults stay.
Machine with_cache_sizes(Machine machine) {
  for (int index = 0;; ++index) {
    const std::string folder = text("/sys/devices/system/cpu/cpu0/cache/index{}/", index);
    int level = 0;
    std::string type;
    std::int64_t kibibytes = 0;
    if (!(std::ifstream(folder + "level") >> level)) return machine;
    std::ifstream(folder + "type") >> type;
    std::ifstream(folder + "size") >> kibibytes;
    if (type == "Instruction" || kibibytes < 8) continue;
    if (level == 1) machine.l1_bytes = kibibytes << 10;
    // A larger one is shared among cores.
    if (level == 2) machine.l2_bytes = std::min<std::int64_t>(kibibytes, 2048) << 10;
  }
}

}  // namespace

std::span<const SimdLevel> simd_levels() {
  static const std::vector<SimdLevel> levels = [] {
    std::vector<SimdLevel> all = vector_levels();
#if defined(__x86_64__)
    if (level_named("avx512_bf16", all) != nullptr && may_use_amx())
      all.push_back({"amx", &simd::kAmx, "avx512"});
#endif
    return all;
  }();
  return levels;
}

SimdLevel find_simd_level(std::string_view name) {
  find_name("FUSEMM_SIMD", name, kLevelNames);
  if (const SimdLevel* level = level_named(name, name == "amx" ? simd_levels() : vector_levels()))
    return *level;
  throw Unsupported(text("FUSEMM_SIMD is {}, but this processor has only: {}", name,
                         join(simd_levels(), ", ", [](const SimdLevel& level) { return level.name; })));
}

Machine this_machine() {
  static const Machine hardware = with_cache_sizes({});
  Machine machine = hardware;
  const std::string forced = environment("FUSEMM_SIMD");
  machine.simd = forced.empty() ? simd_levels().back() : find_simd_level(forced);
  machine.threads = usable_threads();
  return machine;
}

}  // namespace fusemm::cpu
