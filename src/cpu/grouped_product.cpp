// A product whose rows or K come in groups. An inner product multiplies each group, as one of its batches.
#include <algorithm>
#include <vector>

#include "cpu/product.hpp"

namespace fusemm::cpu {
namespace {

/// The inner product takes each group of rows for a batch. This shows the sink the step's one batch instead.
class OneBatch final : public Sink {
 public:
  explicit OneBatch(Sink& sink) : sink_(sink) {}
  void expect(const Block& block, PrefetchQueue& queue) const override {
    sink_.expect({0, block.rows, block.columns}, queue);
  }
  [[nodiscard]] Target destination(const Block& block) const override {
    return sink_.destination({0, block.rows, block.columns});
  }
  void take(const Block& block, const AccumulatorView& accumulators) override {
    sink_.take({0, block.rows, block.columns}, accumulators);
  }

 private:
  Sink& sink_;
};

class GroupedProduct final : public TileProduct {
 public:
  GroupedProduct(const lower::Step& step, const Schedule& schedule, std::unique_ptr<TileProduct> each)
      : groups_(*groups_of(step)),
        extent_(grouped_extent(step)),
        most_rows_(schedule.tile_rows),
        each_(std::move(each)),
        zeros_(round_up(schedule.tile_columns, simd::kChunk)) {}

  void forget(std::byte* scratch) const override { each_->forget(scratch); }

  void run(const Call& call, const Block& tile, Range k_range, std::byte* scratch,
           Sink& sink) const override {
    if (groups_.axis == lower::Groups::Axis::rows) return run_rows(call, tile, k_range, scratch, sink);
    // A part of all K stands for the same share of the group's.
    const std::int64_t start = end_of(call, tile.batch - 1);
    Range own = same_share(k_range, extent_, end_of(call, tile.batch) - start);
    own.first += start;
    own.count > 0 ? each_->run(call, tile, own, scratch, sink) : give_zeros(tile, sink);
  }

 private:
  [[nodiscard]] std::int64_t end_of(const Call& call, std::int64_t group) const {
    const auto& [buffer, dtype, map] = groups_.ends;
    if (group < 0) return 0;
    return std::clamp<std::int64_t>(call.index_at(buffer, dtype, map.offset + offset_at(map.batch, group)), 0,
                                    extent_);
  }

  void run_rows(const Call& call, const Block& tile, Range k_range, std::byte* scratch, Sink& sink) const {
    OneBatch whole(sink);
    std::int64_t group = 0;
    for (std::int64_t row = tile.rows.first; row < tile.rows.end();) {
      while (group < groups_.count && end_of(call, group) <= row) ++group;
      if (group == groups_.count) return give_zeros({0, {row, tile.rows.end() - row}, tile.columns}, sink);
      const Range rows{row, std::min({end_of(call, group), tile.rows.end(), row + most_rows_}) - row};
      each_->run(call, {group, rows, tile.columns}, k_range, scratch, whole);
      row = rows.end();
    }
  }

  void give_zeros(const Block& block, Sink& sink) const {
    const auto* const zeros = reinterpret_cast<const std::byte*>(zeros_.data());
    for (std::int64_t row = 0; row < block.rows.count; ++row)
      sink.take({block.batch, block.rows.part(row, 1), block.columns}, {{zeros, zeros}, std::ssize(zeros_)});
  }

  const lower::Groups& groups_;
  std::int64_t extent_;
  std::int64_t most_rows_;
  std::unique_ptr<TileProduct> each_;
  std::vector<double> zeros_;  ///< A row, in any type.
};

}  // namespace

std::unique_ptr<TileProduct> make_grouped_product(const lower::Step& step, const Schedule& schedule,
                                                  std::unique_ptr<TileProduct> each) {
  return std::make_unique<GroupedProduct>(step, schedule, std::move(each));
}

}  // namespace fusemm::cpu
