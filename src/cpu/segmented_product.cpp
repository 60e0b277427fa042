// A product of several segments. They share the schedule's tiles, and each is packed and multiplied in the
// way that suits its own operands.
#include <cmath>
#include <cstring>
#include <deque>

#include "cpu/product.hpp"
#include "cpu/tile_accumulators.hpp"

namespace fusemm::cpu {
namespace {

class SegmentedProduct final : public TileProduct {
 public:
  SegmentedProduct(const lower::Step& step, Machine machine, const Schedule& schedule, MemoryPlan& scratch)
      : geometry_(*step.product, machine, schedule),
        accumulators_at_(scratch.reserve(geometry_.bytes())),
        longest_k_(longest_segment(*step.product).k) {
    machine.threads = 1;  // Or a segment's schedule would cut the tiles again.
    const bool is_naive = schedule.loop == Schedule::Loop::naive;
    for (const lower::Segment& segment : step.product->segments) {
      lower::Step& alone = steps_.emplace_back(step);
      alone.product->segments = {segment};
      // Another layout may need the other operand resident, and K in other blocks.
      const bool is_longest = &segment == &longest_segment(*step.product);
      const Schedule best = is_longest || is_naive
                                ? schedule
                                : choose(alone, machine, {.split_k = 1}, schedule.order, false).schedule;
      Config pinned = is_longest ? schedule.config : Config{};
      pinned.split_k = 1;
      pinned.tile = {static_cast<int>(schedule.tile_rows), static_cast<int>(schedule.tile_columns),
                     static_cast<int>(best.block_k)};
      const Schedule own = choose(alone, machine, pinned, schedule.order, is_naive).schedule;
      products_.push_back(make_product(alone, machine, own, scratch));
    }
  }

  void forget(std::byte* scratch) const override {
    for (const auto& product : products_) product->forget(scratch);
  }

  /// A part of the longest segment's K stands for the same share of each.
  void run(const Call& call, const Block& tile, Range k_range, std::byte* scratch,
           Sink& sink) const override {
    TileAccumulators accumulators(geometry_, tile, scratch + accumulators_at_);
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      const lower::Segment& segment = steps_[index].product->segments.front();
      Range own = same_share(k_range, longest_k_, segment.k);
      const double scale = segment.scale.value(call.arguments.scalars);
      if (std::abs(scale) > 1) {
        // Parts that are scaled up one by one can overflow where their sum would not, so the first takes all.
        own = {0, k_range.first == 0 ? segment.k : 0};
        if (own.count == 0) std::memset(scratch + accumulators_at_, 0, geometry_.bytes());
      }
      if (own.count > 0) {
        products_[index]->run(call, tile, own, scratch, accumulators);
        accumulators.start_adding();
      }
      accumulators.scale(scale);
    }
    sink.take(tile, accumulators.view());
  }

 private:
  TileAccumulators::Geometry geometry_;
  std::int64_t accumulators_at_;
  std::int64_t longest_k_;
  std::deque<lower::Step> steps_;  ///< With one segment each.
  std::vector<std::unique_ptr<TileProduct>> products_;
};

}  // namespace

std::unique_ptr<TileProduct> make_segmented_product(const lower::Step& step, const Machine& machine,
                                                    const Schedule& schedule, MemoryPlan& scratch) {
  return std::make_unique<SegmentedProduct>(step, machine, schedule, scratch);
}

}  // namespace fusemm::cpu
