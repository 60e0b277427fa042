// The producer of a kernel with a gathered operand. TMA cannot gather, so the whole warpgroup copies that one
// by cp.async, into the layout that TMA would leave. One of its threads still asks TMA for the other.
#pragma once

#include "gpu/device/box_loader.cuh"
#include "gpu/device/vector_loader.cuh"

namespace fusemm::device {

template <class Spec>
class GatherProducer : Stages<Spec> {
 public:
  using Operands = Stages<Spec>;
  using Params = typename Spec::Params;

  static FUSEMM_INLINE void run(const Params& params, int warp, int rank) {
    typename Operands::Position stage;
    wait_for_earlier_kernels();
    auto scheduler = make_scheduler<Spec>(params);
    for (Item<Spec> item; scheduler.next(item);) {
      Spec::Segments::each(params, item, [&]<class Segment>(Segment, tile::KRange<int> range) {
        auto left = copies_of<typename Segment::Left>(params, item.batch, item.rows);
        auto right = copies_of<typename Segment::Right>(params, item.batch, item.columns);
#pragma unroll 1
        for (int step = range.begin; step < range.end; ++step, stage.advance()) {
          const tile::KStep<int> ks = range.in_order(step, Spec::kShape.tile_k);
          const auto left_entries = left.look_up(ks);
          const auto right_entries = right.look_up(ks);
          Operands::empty(stage.slot).wait(stage.phase ^ 1);
          if (warp == 0 && elected())
            Operands::template load_boxes<Segment>(params, item, range, step, rank, stage.slot);
          if constexpr (Operands::kHasTables) {
            if (warp == 1) Operands::template fetch_tables<Segment>(params, item, range, step, stage.slot);
          }
          left.fetch(stage.slot, ks, left_entries);
          right.fetch(stage.slot, ks, right_entries);
          Operands::full(stage.slot).arrive_after_copies();
        }
      });
    }
    commit_copies();
    wait_for_copies<0>();
    Operands::outlive_signals(stage);
  }

 private:
  struct NoCopies {
    FUSEMM_INLINE int look_up(tile::KStep<int>) const { return 0; }
    FUSEMM_INLINE void fetch(int, tile::KStep<int>, int) const {}
  };

  template <class Operand>
  static FUSEMM_INLINE auto copies_of(const Params& params, int batch, tile::Span<int> span) {
    if constexpr (kIsBoxed<Operand>) {
      return NoCopies{};
    } else {
      return VectorCopies<Spec, Operand>(params, batch, span);
    }
  }
};

}  // namespace fusemm::device
