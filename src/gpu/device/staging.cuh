// Keeps a warp's staged loads and stores moving through their rings of buffers.
#pragma once

#include "gpu/device/epilogue.cuh"
#include "gpu/device/staged_ports.cuh"

namespace fusemm::device {

template <class Spec>
class Staging {
 public:
  /// `barriers` is the address of this warp's, one for each load buffer.
  explicit FUSEMM_INLINE Staging(u32 barriers) : barriers_(barriers) {}

  /// A tile's side inputs are asked for subtile by subtile, over the `steps` of its main loop. All blocks
  /// asking at once would keep the operands waiting.
  FUSEMM_INLINE void open(int steps) {
    opened_ = 0;
    interval_ = steps / (kSubtiles + 1);
    idle_steps_ = 0;
  }

  /// The first subtiles go to the load buffers, and the others as far as the L2 cache.
  template <class Program>
  FUSEMM_INLINE void step(Program& program, const ThreadContext<Spec>& here) {
    if constexpr (kLoadStages > 0) {
      if (opened_ == kSubtiles || --idle_steps_ > 0) return;
      if (opened_ < kLoadStages) {
        request_first(program, here);
      } else if (exists(here, opened_) && elected()) {
        program.each_port([&](auto& port) { port.prefetch(here, subtile_at<Spec>(opened_)); });
      }
      ++opened_;
      idle_steps_ = interval_;
    }
  }

  /// After the main loop, fills the buffers that it had no time for.
  template <class Program>
  FUSEMM_INLINE void catch_up(Program& program, const ThreadContext<Spec>& here) {
    if constexpr (kLoadStages > 0) {
#pragma unroll 1
      for (; opened_ < kLoadStages; ++opened_) request_first(program, here);
      opened_ = kSubtiles;
    }
  }

  template <int kPass, class Program>
  FUSEMM_INLINE u32 wait_for_loads(Program& program) {
    if (takes_loads<kPass>(program)) barrier(loads_.slot).wait(loads_.phase);
    return loads_.slot;
  }

  FUSEMM_INLINE u32 wait_for_store_buffer() {
    if constexpr (kStoreStages > 0) {
      tma::wait_for_stores<kStoreStages - 1>();
      __syncwarp();
    }
    return stores_.slot;
  }

  /// Sends the subtile's outputs, and refills the buffer that its inputs came from.
  template <int kPass, class Program>
  FUSEMM_INLINE void close_subtile(Program& program, const ThreadContext<Spec>& here, int position) {
    constexpr bool kStores = kStoreStages > 0 && kPass + 1 == Program::kPasses;
    const int next = kPass * kSubtiles + position + kLoadStages;
    const bool loads = takes_loads<kPass>(program);
    const bool refills = loads && next < Program::kPasses * kSubtiles;
    if (kStores || loads) {
      hand_over_to_tma();
      if (elected()) {
        if constexpr (kStores) {
          if (exists(here, position)) {
            program.each_port([&](auto& port) { port.send(here, subtile_at<Spec>(position), stores_.slot); });
          }
          tma::commit_stores();
        }
        if (refills) request(program, here, next % kSubtiles, loads_.slot);
      }
    }
    if constexpr (kStores) stores_.advance();
    if (loads) loads_.advance();
  }

 private:
  static constexpr int kLoadStages = Spec::kShape.load_stages;
  static constexpr int kStoreStages = Spec::kShape.store_stages;
  static constexpr int kSubtiles = Spec::kShape.map.subtiles();

  FUSEMM_INLINE Barrier barrier(u32 slot) const {
    return {barriers_ + slot * tile::TmaMemory::kBarrierBytes};
  }

  /// Whether this pass or an earlier one reads a staged load. Until one does, the buffers keep the first
  /// subtiles, and are not refilled.
  template <int kPass, class Program>
  static FUSEMM_INLINE bool takes_loads(Program& program) {
    bool takes = kLoadStages > 0 && kPass + 1 == Program::kPasses;
    program.template each_port_of<kPass>([&]<class Port>(Port&) { takes |= Port::kIsStagedLoad; });
    if constexpr (kPass > 0) takes |= takes_loads<kPass - 1>(program);
    return takes;
  }

  /// TMA is slow to find that a box lies outside its tensor.
  static FUSEMM_INLINE bool exists(const ThreadContext<Spec>& here, int position) {
    const Subtile subtile = subtile_at<Spec>(position);
    return here.has_row(here.subtile_row(subtile.row_block)) &&
           here.has_column(here.subtile_column(subtile.column_block));
  }

  template <class Program>
  FUSEMM_INLINE void request(Program& program, const ThreadContext<Spec>& here, int position, u32 slot) {
    if (!exists(here, position)) return barrier(slot).arrive();
    barrier(slot).arrive_expecting(Spec::kStagedLoadBytes);
    program.each_port(
        [&](auto& port) { port.request(here, subtile_at<Spec>(position), slot, barrier(slot).address); });
  }

  template <class Program>
  FUSEMM_INLINE void request_first(Program& program, const ThreadContext<Spec>& here) {
    if (elected()) request(program, here, opened_, (loads_.slot + opened_) % kLoadStages);
  }

  u32 barriers_;
  int opened_ = kSubtiles;  ///< The subtiles that have been asked for.
  int interval_ = 0;
  int idle_steps_ = 0;
  Ring<kLoadStages> loads_;
  Ring<kStoreStages> stores_;
};

}  // namespace fusemm::device
