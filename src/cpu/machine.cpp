#include "cpu/machine.hpp"

#include <array>
#include <fstream>
#include <vector>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "core/text.hpp"
#include "cpu/threads.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cpu {
namespace {

constexpr std::array<std::string_view, 4> kLevelNames = {"portable", "avx2", "avx512", "neon"};

std::vector<SimdLevel> detect_levels() {
  std::vector<SimdLevel> levels = {{"portable", &simd::kPortable}};
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C, and every one with AVX-512 BW has CD.
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return levels;
  levels.push_back({"avx2", &simd::kAvx2});
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    levels.push_back({"avx512", &simd::kAvx512});
  }
#elif defined(__aarch64__)
  levels.push_back({"neon", &simd::kNeon});
#endif
  return levels;
}

Machine with_bf16_units(Machine machine) {
#if defined(__x86_64__)
  const auto leaf_7 = [](unsigned subleaf) {
    std::array<unsigned, 4> words{};
    __get_cpuid_count(7, subleaf, words.data(), &words[1], &words[2], &words[3]);
    return words;
  };
  machine.has_bf16_vectors = (leaf_7(1)[0] & (1U << 5)) != 0;
  machine.has_bf16_tiles = (leaf_7(0)[3] & (1U << 22)) != 0;
#endif
  return machine;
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
  static const std::vector<SimdLevel> levels = detect_levels();
  return levels;
}

SimdLevel find_simd_level(std::string_view name) {
  find_name("FUSEMM_SIMD", name, kLevelNames);
  for (const SimdLevel& level : simd_levels()) {
    if (level.name == name) return level;
  }
  throw Unsupported(text("FUSEMM_SIMD is {}, but this processor has only: {}", name,
                         join(simd_levels(), ", ", [](const SimdLevel& level) { return level.name; })));
}

Machine this_machine() {
  static const Machine hardware = with_cache_sizes(with_bf16_units({}));
  Machine machine = hardware;
  const std::string forced = environment("FUSEMM_SIMD");
  machine.simd = forced.empty() ? simd_levels().back() : find_simd_level(forced);
  machine.threads = usable_threads();
  return machine;
}

}  // namespace fusemm::cpu
