// One sum at a time, with no micro-kernel: a result to compare the others with.
#include <vector>

#include "cpu/operand.hpp"
#include "cpu/product.hpp"

namespace fusemm::cpu {
namespace {

/// Multiplies in T, and adds each piece of K to a Sum. An unsigned Sum wraps as int32 does.
template <class T, class Sum>
class NaiveProduct final : public TileProduct {
 public:
  NaiveProduct(const lower::Product& product, const simd::Routines& routines, std::int64_t columns,
               MemoryPlan& scratch)
      : left_(routines, product.segments.front().left, 0),
        pitch_(round_up(columns, simd::kChunk)),
        sums_(scratch.reserve(2 * pitch_ * sizeof(Sum))) {
    for (int panel = 0; panel < product.panels(); ++panel)
      panels_.emplace_back(routines, product.segments.front().right, panel);
  }

  void run(const Call& call, const Block& tile, Range depth, std::byte* scratch, Sink& sink) const override {
    Sums sums{.pitch = pitch_};
    for (int panel = 0; panel < std::ssize(panels_); ++panel) {
      Sum* const row = reinterpret_cast<Sum*>(scratch + sums_) + panel * pitch_;
      for (std::int64_t column = 0; column < tile.columns.count; ++column) {
        row[column] = sum(call, panels_[panel], {tile.batch, tile.rows, tile.columns.part(column, 1)}, depth);
      }
      sums.panels[panel] = reinterpret_cast<const std::byte*>(row);
    }
    sink.take(tile, sums);
  }

 private:
  static constexpr std::int64_t kPiece = 256;

  [[nodiscard]] Sum sum(const Call& call, const PanelReader& right, const Block& element, Range depth) const {
    Sum total = 0;
    for (std::int64_t done = 0; done < depth.count; done += kPiece) {
      const Range piece = depth.part(done, kPiece);
      T a[kPiece];
      T b[kPiece];
      left_.decode(call, {element.batch, element.rows, piece}, {reinterpret_cast<std::byte*>(a)});
      right.decode(call, {element.batch, element.columns, piece}, {reinterpret_cast<std::byte*>(b)});
      T partial = 0;
      for (std::int64_t k = 0; k < piece.count; ++k) partial += a[k] * b[k];
      total += static_cast<std::conditional_t<std::is_integral_v<Sum>, std::int32_t, Sum>>(partial);
    }
    return total;
  }

  PanelReader left_;
  std::vector<PanelReader> panels_;
  std::int64_t pitch_;
  std::int64_t sums_;
};

}  // namespace

std::unique_ptr<TileProduct> make_naive_product(const lower::Step& step, const Machine& machine,
                                                const Schedule& schedule, MemoryPlan& scratch) {
  const auto make = [&]<class T, class Sum>(T, Sum) -> std::unique_ptr<TileProduct> {
    return std::make_unique<NaiveProduct<T, Sum>>(*step.product, *machine.simd.routines,
                                                  schedule.tile_columns, scratch);
  };
  switch (sum_type(*step.product)) {
    case DType::f64: return make(double{}, double{});
    case DType::i32: return make(float{}, std::uint32_t{});
    default: return make(float{}, float{});
  }
}

}  // namespace fusemm::cpu
