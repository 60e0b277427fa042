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

  /// A tile's side inputs are asked for piece by piece, over the `steps` of its main loop. All blocks asking
  /// at once would keep the operands waiting.
  FUSEMM_INLINE void open(int steps) {
    opened_ = 0;
    interval_ = steps / (kPieces + 1);
    idle_steps_ = 0;
  }

  /// The first pieces go to the load buffers, and the others as far as the L2 cache.
  template <class Program>
  FUSEMM_INLINE void step(Program& program, const Place<Spec>& here) {
    if constexpr (kLoadDepth > 0) {
      if (opened_ == kPieces || --idle_steps_ > 0) return;
      if (opened_ < kLoadDepth) {
        request_first(program, here);
      } else if (exists(here, opened_) && elected()) {
        program.each_port([&](auto& port) { port.prefetch(here, piece_at<Spec>(opened_)); });
      }
      ++opened_;
      idle_steps_ = interval_;
    }
  }

  /// After the main loop, fills the buffers that it had no time for.
  template <class Program>
  FUSEMM_INLINE void catch_up(Program& program, const Place<Spec>& here) {
    if constexpr (kLoadDepth > 0) {
#pragma unroll 1
      for (; opened_ < kLoadDepth; ++opened_) request_first(program, here);
      opened_ = kPieces;
    }
  }

  FUSEMM_INLINE u32 wait_for_loads() {
    if constexpr (kLoadDepth > 0) barrier(loads_.slot).wait(loads_.lap);
    return loads_.slot;
  }

  FUSEMM_INLINE u32 wait_for_store_buffer() {
    if constexpr (kStoreDepth > 0) {
      tma::wait_for_stores<kStoreDepth - 1>();
      __syncwarp();
    }
    return stores_.slot;
  }

  /// Sends the piece's outputs, and refills the buffer that its inputs came from.
  template <int kPhase, class Program>
  FUSEMM_INLINE void close_piece(Program& program, const Place<Spec>& here, int position) {
    constexpr bool kStores = kStoreDepth > 0 && kPhase + 1 == Program::kPhases;
    const int next = kPhase * kPieces + position + kLoadDepth;
    const bool refills = kLoadDepth > 0 && next < Program::kPhases * kPieces;
    if constexpr (kStores || kLoadDepth > 0) {
      hand_over_to_tma();
      if (elected()) {
        if constexpr (kStores) {
          if (exists(here, position)) {
            program.each_port([&](auto& port) { port.send(here, piece_at<Spec>(position), stores_.slot); });
          }
          tma::commit_stores();
        }
        if (refills) request(program, here, next % kPieces, loads_.slot);
      }
    }
    if constexpr (kStores) stores_.advance();
    if constexpr (kLoadDepth > 0) loads_.advance();
  }

 private:
  static constexpr int kLoadDepth = Spec::kShape.load_depth;
  static constexpr int kStoreDepth = Spec::kShape.store_depth;
  static constexpr int kPieces = Spec::kShape.map.pieces();

  FUSEMM_INLINE Barrier barrier(u32 slot) const {
    return {barriers_ + slot * tile::WgmmaMemory::kBarrierBytes};
  }

  /// TMA is slow to find that a box lies outside its tensor.
  static FUSEMM_INLINE bool exists(const Place<Spec>& here, int position) {
    const Piece piece = piece_at<Spec>(position);
    return here.has_row(here.piece_row(piece.row_block)) &&
           here.has_column(here.piece_column(piece.column_block));
  }

  template <class Program>
  FUSEMM_INLINE void request(Program& program, const Place<Spec>& here, int position, u32 slot) {
    if (!exists(here, position)) return barrier(slot).arrive();
    barrier(slot).arrive_expecting(Spec::kStagedLoadBytes);
    program.each_port(
        [&](auto& port) { port.request(here, piece_at<Spec>(position), slot, barrier(slot).address); });
  }

  template <class Program>
  FUSEMM_INLINE void request_first(Program& program, const Place<Spec>& here) {
    if (elected()) request(program, here, opened_, (loads_.slot + opened_) % kLoadDepth);
  }

  u32 barriers_;
  int opened_ = kPieces;  ///< The pieces that have been asked for.
  int interval_ = 0;
  int idle_steps_ = 0;
  Ring<kLoadDepth> loads_;
  Ring<kStoreDepth> stores_;
};

}  // namespace fusemm::device
