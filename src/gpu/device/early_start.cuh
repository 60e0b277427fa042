// What a small block with TMA does while the kernel before it ends, so that the memory never falls idle.
#pragma once

#include "gpu/device/box_loader.cuh"

namespace fusemm::device {

template <class Spec>
class EarlyStart : Stages<Spec> {
 public:
  using Params = typename Spec::Params;

  /// By one thread.
  static FUSEMM_INLINE void run(const Params& params, int rank) {
    if constexpr (kFills) fill_stages(params, rank);
    prefetch(params, rank);
  }

 private:
  using Operands = Stages<Spec>;
  static constexpr tile::Shape kShape = Spec::kShape;
  static constexpr bool kFills = kShape.early != tile::OperandSide::none;

  /// Loads the operand Shape::early into the first stages. The producer loads the other one later.
  static FUSEMM_INLINE void fill_stages(const Params& params, int rank) {
    auto scheduler = make_scheduler<Spec>(params);
    int slot = 0;
    for (Item<Spec> item; slot < kShape.stages && scheduler.next(item);) {
      Spec::Segments::each(params, item, [&]<class Segment>(Segment, tile::KRange<int> range) {
#pragma unroll 1
        for (int step = range.begin; step < range.end && slot < kShape.stages; ++step, ++slot) {
          Operands::template expect_boxes<Segment>(item, slot);
          Operands::template load_side<Segment, kShape.early == tile::OperandSide::left>(params, item, range,
                                                                                         step, rank, slot);
        }
      });
    }
  }

  /// Prefetches into the L2 cache. That is safe even for an operand that the kernel before still writes,
  /// since those writes go to the same cache.
  static FUSEMM_INLINE void prefetch(const Params& params, int rank) {
    Item<Spec> item;
    if (!make_scheduler<Spec>(params).next(item)) return;
    const tile::TileSchedule& schedule = params.grid.schedule;
    int filled = kFills ? kShape.stages : 0;
    Spec::Segments::each(params, item, [&]<class Segment>(Segment, tile::KRange<int> range) {
      // Blocks that need the same operand tiles share out the steps, and so can look further ahead.
      const auto fetch = [&]<class Operand>(Operand, tile::OperandSide side, tile::Span<int> span,
                                            int own_index, int sharing_blocks) {
        constexpr tile::BoxLoader kLoader = Operand::kLoader;
        const u64 policy = tma::cache_policy(kLoader.tensor.used_once);
        // A short range is fetched whole: its last steps would wait for the memory with nothing else to do.
        const int depth =
            kShape.stages *
            (range.end - range.begin <= 2 * kShape.stages ? 4 : tile::smaller(sharing_blocks, 4));
        const int end = tile::smaller(range.end, range.begin + depth);
#pragma unroll 1
        for (int step = range.begin + (side == kShape.early ? filled : 0) + own_index; step < end;
             step += sharing_blocks) {
          kLoader.each_box(
              params.digits, item.batch, span, range, step, rank, [&](const tile::BoxLoader::Box& box) {
                tma::prefetch<Operand::kLoader.tensor.tma_rank>(params.maps[box.map], box.corner, policy);
              });
        }
      };
      fetch(typename Segment::Left{}, tile::OperandSide::left, item.rows,
            item.columns.tile / kShape.cluster_columns, schedule.tile_columns);
      fetch(typename Segment::Right{}, tile::OperandSide::right, item.columns,
            schedule.group_height.remainder(item.rows.tile / kShape.cluster_rows),
            schedule.group_height.value);
      filled = tile::larger(filled - (range.end - range.begin), 0);
    });
  }
};

}  // namespace fusemm::device
