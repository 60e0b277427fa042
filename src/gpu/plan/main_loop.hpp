// What the planner, the code generator and the model know of a main loop. Each is a folder of gpu/loops.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "core/text.hpp"
#include "fusemm/options.hpp"
#include "gpu/plan/gpu.hpp"
#include "gpu/plan/launch.hpp"
#include "gpu/plan/memory.hpp"
#include "target/kernel.hpp"

namespace fusemm::gpu {

/// What a candidate is planned under: the GPU, the options that matter here, and the scratch so far.
struct Setting {
  const Gpu& gpu;
  Memory& memory;
  Precision precision = Precision::strict;
  int max_sms = 0;
  bool is_batch_invariant = false;

  [[nodiscard]] int sms() const { return max_sms > 0 ? std::min(max_sms, gpu.sms) : gpu.sms; }
};

class TileList;

struct MainLoop {
  std::string_view name;    ///< Profilers show the kernel as fusemm_<name>.
  std::string_view folder;  ///< In gpu/loops. Its kernel.cuh defines the class `kernel`.
  std::string_view kernel;
  std::optional<Mainloop> choice;  ///< Nothing, if no config can ask for it.

  bool (*runs_on)(const Gpu& gpu) = [](const Gpu&) { return true; };
  /// A producer warpgroup loads boxes for persistent blocks, which may form clusters and stage their ports.
  bool uses_tma = false;
  bool uses_tensor_cores = false;
  bool rounds_to_tf32 = false;  ///< In registers, with ties away from zero.
  bool scales_chunks = false;   ///< With Shape::chunk_steps, scales apply to accumulators and not to codes.
  /// In elements. A larger tile's accumulators leave no registers for the state of stream-K.
  int largest_streamed_tile = 1 << 20;
  double streaming_slowdown = 1;  ///< A factor on the time that the memory needs.

  /// Offers the tiles that may suit the product.
  void (*list_tiles)(TileList& list) = nullptr;
  /// What autotuning tries besides.
  std::vector<Config> (*catalog)(DType dtype, int level) = nullptr;
  /// Whether to pack the operand, which has `rows` rows.
  bool (*wants_pack)(const lower::Operand& operand, std::int64_t rows, RaggedAxis ragged,
                     const Memory& memory) = nullptr;
  /// Fits the kernel to `launch.work`: its shape, loaders, ports and resources. It takes a config whose axes
  /// are the kernel's, fills in what is open, and throws a Rejection if that cannot be met.
  void (*fit)(Launch& launch, Config& config, const Setting& setting) = nullptr;
  /// The cycles of one block's K step without its waits for memory, while `neighbours` blocks share the SM.
  double (*step_cycles)(const Launch& launch, const SegmentPlan& segment, const Gpu& gpu,
                        double neighbours) = nullptr;
  /// Further members of the generated segment, such as the one form of an instruction that it uses.
  std::string (*instructions)(const Launch& launch, const SegmentPlan& segment) = nullptr;
};

/// Those that a config can ask for, in the order in which they are tried.
std::span<const MainLoop* const> main_loops();
/// Throws a Rejection if the GPU has none of that name.
const MainLoop& main_loop(Mainloop choice);

extern const MainLoop kNaiveLoop;
extern const MainLoop kPointwiseLoop;
extern const MainLoop kSumOfPartsLoop;
extern const MainLoop kWinnersLoop;
extern const MainLoop kListsLoop;

/// Thrown while a candidate is derived, and caught by the planner.
using target::Rejection;

template <class... Args>
void require(bool holds, fmt::format_string<const Args&...> reason, const Args&... arguments) {
  if (!holds) throw Rejection{text(reason, arguments...)};
}

}  // namespace fusemm::gpu
