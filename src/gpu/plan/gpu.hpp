// What the planner knows of a GPU. It is plain data, so a machine with none can plan for one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "gpu/plan/cost_constants.hpp"

namespace fusemm::gpu {

/// The unit in which the L2 cache reads and writes.
inline constexpr int kSectorBytes = 32;
inline constexpr int kSmRegisters = 65'536;

struct Gpu {
  std::string name;
  int capability = 0;  ///< 90 for 9.0.
  int sms = 0;
  int block_shared_bytes = 0;
  std::int64_t l2_bytes = 0;
  double memory_bytes_per_ns = 0;
  double cycles_per_ns = 0;  ///< Under load.

  /// Multiply-adds of one SM in one cycle.
  double tensor_rate = 0;  ///< For 16-bit operands.
  double f32_rate = 0;
  double f64_rate = 0;
  double f64_tensor_rate = 0;

  int largest_cluster = 8;  ///< In blocks. A part of a GPU may have room for fewer.

  CostConstants costs;

  /// The driver keeps this much of an SM's shared memory for each block.
  static constexpr int kReservedSharedBytes = 1024;

  [[nodiscard]] int sm_shared_bytes() const { return block_shared_bytes + kReservedSharedBytes; }
  [[nodiscard]] bool has_wgmma() const { return capability == 90; }
  [[nodiscard]] bool has_mma() const { return capability >= 80; }
  /// Whether no main loop has the instructions of its fastest tensor cores: those of Volta, Turing, and
  /// Blackwell in data centres.
  [[nodiscard]] bool has_foreign_tensor_cores() const {
    return (capability >= 70 && capability < 80) || (capability >= 100 && capability < 120);
  }
  /// Whether a kernel can start before the one ahead of it has ended.
  [[nodiscard]] bool overlaps_launches() const { return capability >= 90; }
};

/// A cluster lies within one GPC. GPCs have even numbers of SMs, but not all are multiples of four.
inline int usable_sms(int sms, int cluster_size) {
  return cluster_size > 2 && sms > 16 ? sms * 10 / 11 : sms;
}

/// The best-known chip of a compute capability. A real device overwrites what its driver can tell.
Gpu typical_gpu(int capability);

inline constexpr std::string_view kGpuPlatforms[] = {"h100", "a100"};

/// Nothing, unless `platform` is one of kGpuPlatforms.
std::optional<Gpu> find_gpu(std::string_view platform);

}  // namespace fusemm::gpu
