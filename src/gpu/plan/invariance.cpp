#include "gpu/plan/invariance.hpp"

#include "gpu/plan/fitting.hpp"
#include "gpu/plan/operands.hpp"

namespace fusemm::gpu {
namespace {

/// By the types and the chip alone.
Mainloop invariant_loop(const Work& work, const Setting& setting) {
  const DType dtype = work.dtype();
  if (!allows_tensor_cores(work, setting)) return Mainloop::simt;
  if (setting.gpu.has_wgmma() && dtype != DType::f64) return Mainloop::wgmma;
  return setting.gpu.has_mma() && dtype != DType::e4m3 && dtype != DType::e5m2 ? Mainloop::mma
                                                                               : Mainloop::simt;
}

}  // namespace

Config with_invariant_order(Config chosen, const Config& pinned, const Work& work, const Setting& setting) {
  constexpr int kUsualWidth = 128;
  const Mainloop loop = *(chosen.mainloop = pinned.mainloop.value_or(invariant_loop(work, setting)));
  if (!has_reductions(work.step)) return chosen;
  // A reduction's order follows the tile.
  const bool is_wide =
      reduces_in_program(work.step) && work.step.columns * work.step.product->panels() > kUsualWidth;
  const int width = is_wide ? 2 * kUsualWidth : kUsualWidth;
  const bool is_halved = loop != Mainloop::wgmma || is_decoded(work.first().right);
  chosen.tile = {is_halved ? 64 : 128, width, loop == Mainloop::simt ? kInvariantSimtK : line_k(work)};
  if (has_transposed_codes(work.first().left)) (*chosen.tile)[0] = 128;
  chosen.warps.reset();
  chosen.pingpong = false;
  chosen.swap_operands = is_decoded(work.first().right);
  return chosen;
}

int invariant_split(const Work& work, const MainLoop& loop) {
  constexpr std::int64_t kMostParts = 1024;
  const bool has_chunks = loop.uses_tensor_cores && work.accumulator == DType::f32 &&
                          bytes_of(work.dtype()) > 1 && is_plain(work.first().left) &&
                          is_plain(work.first().right) && work.k() > kLongestTensorSum;
  const bool splits = has_chunks && work.segments().size() == 1 && work.k() % kChunkK == 0 &&
                      work.k() / kChunkK <= kMostParts && !has_reductions(work.step);
  return splits ? static_cast<int>(work.k() / kChunkK) : 1;
}

void require_invariant_order(const Work& work, const Config& config) {
  require(*config.mainloop != Mainloop::gemv,
          "gemv shares out K by the layout, which batch_invariant forbids");
  require(!*config.stream_k &&
              (*config.split_k == 1 || *config.split_k == invariant_split(work, main_loop(*config.mainloop))),
          "batch_invariant splits K only above {}, into parts of {}", kLongestTensorSum, kChunkK);
}

}  // namespace fusemm::gpu
