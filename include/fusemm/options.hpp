#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fusemm/tensor.hpp"
#include "fusemm/tiling.hpp"

#pragma GCC visibility push(default)
namespace fusemm {

enum class Precision : std::uint8_t {
  strict,  ///< f32 operands are never narrowed.
  tf32,    ///< f32 products may run as TF32.
  split,   ///< An f32 product may be a sum of narrow ones, with f32's accuracy, range and special values.
  fp8,     ///< 16-bit operands are quantized to fp8 at each call, in the backward pass too.
};

enum class Strategy : std::uint8_t {
  automatic,      ///< A stored tuning result, or else the cost model's choice. Its name in text is "auto".
  autotune,       ///< Time the candidates and keep the winner.
  naive,          ///< One output per thread.
  residue_first,  ///< The `mma` loop, with the K remainder first.
};

enum class Backend : std::uint8_t {
  automatic,  ///< Where the tensors live. Its name in text is "auto".
  model,      ///< Replay the platform's plan on host tensors, with checks.
};

enum class Mainloop : std::uint8_t {
  wgmma,  ///< Hopper's warpgroup tensor core instructions, fed by TMA.
  mma,    ///< Warp-level tensor core instructions, compute capability 8.0 and up.
  simt,   ///< Plain multiply-adds: any type, stride and alignment.
  gemv,   ///< Plain multiply-adds, for a few rows or columns.
  simd,   ///< The CPU's.
};

/// The free choices of a product. Set any subset, and the planner fills in the rest.
struct Config {
  std::optional<Mainloop> mainloop;
  std::optional<std::array<int, 3>> tile;     ///< A block's m, n and k; on the CPU, the cache blocks.
  std::optional<std::array<int, 3>> warps;    ///< Warps along m, n and k.
  std::optional<int> stages;                  ///< Operand tiles in flight.
  std::optional<int> epilogue_stages;         ///< Shared-memory buffers for each staged side input or output.
  std::optional<std::array<int, 2>> cluster;  ///< Blocks along m and n that share their operand loads.
  std::optional<int> swizzle;                 ///< Tiles are walked in raster groups of this many.
  std::optional<int> split_k;
  std::optional<bool> stream_k;
  std::optional<bool> pingpong;       ///< Two consumer warpgroups take tiles in turn.
  std::optional<bool> swap_operands;  ///< Compute the transposed product.
  std::optional<bool> pack_a;         ///< Copy the left operand into a faster layout first.
  std::optional<bool> pack_b;         ///< The same for the right operand.
  std::optional<Tiling> tiling;       ///< On an NPU platform, in place of all the other fields.
  std::optional<int> skew;  ///< Classes of rows, each shifted so that a misaligned output is aligned.
  std::optional<bool> split_in_cluster;  ///< The parts of `split_k` meet in shared memory.

  friend bool operator==(const Config&, const Config&) = default;
};

struct Options {
  Precision precision = Precision::strict;
  std::optional<Strategy> strategy;  ///< Unset: FUSEMM_STRATEGY, or else automatic.
  int level = 1;                     ///< How wide autotuning searches: 1, 2 or 3.
  Config config;
  Backend backend = Backend::automatic;
  std::string platform;  ///< Empty: the machine at hand, or "h100" under the model back end.
  int max_sms = 0;  ///< The most SMs that a kernel may occupy, to leave some for others. 0: all. GPUs only.
  bool batch_invariant = false;  ///< A row's results have the same bits in any batch.
  /// The rows of a wide product that are worked on at a time: a multiple of 16. 0: the planner chooses.
  int chunk_rows = 0;
  /// A 16-bit value that passes between steps may be rounded to its type, as in eager code. It moves fewer
  /// bytes.
  bool rounds_intermediates = false;
};

/// The catalogue of the `mma` loop for f16, bf16 or f32, up to an autotuning level.
std::vector<Config> configs(DType dtype, int level = 3);

std::string_view to_string(Precision precision);
std::string_view to_string(Strategy strategy);
std::string_view to_string(Backend backend);
std::string_view to_string(Mainloop mainloop);
/// The fields that are set, as in "mainloop=wgmma tile=128x256x64".
std::string to_string(const Config& config);

/// Each throws an InvalidArgument that lists the known names.
Precision parse_precision(std::string_view name);
Strategy parse_strategy(std::string_view name);
Backend parse_backend(std::string_view name);
Mainloop parse_mainloop(std::string_view name);

}  // namespace fusemm
#pragma GCC visibility pop
