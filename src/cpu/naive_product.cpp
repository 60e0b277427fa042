// One sum at a time, with no micro-kernel: a result to compare the others with.
#include <vector>

#include "cpu/operand.hpp"
#include "cpu/product.hpp"

namespace fusemm::cpu {
namespace {

/// Multiplies in T, and adds each block of K to an Accumulator. An unsigned one wraps as int32 does.
template <class T, class Accumulator>
class NaiveProduct final : public TileProduct {
 public:
  NaiveProduct(const lower::Product& product, const simd::Routines& routines, std::int64_t columns,
               MemoryPlan& scratch)
      : left_(routines, product.segments.front().left, 0, kType),
        pitch_(round_up(columns, simd::kChunk)),
        accumulators_at_(scratch.reserve(2 * pitch_ * sizeof(Accumulator))) {
    for (int panel = 0; panel < product.panels(); ++panel)
      panels_.emplace_back(routines, product.segments.front().right, panel, kType);
  }

  void run(const Call& call, const Block& tile, Range k_range, std::byte* scratch,
           Sink& sink) const override {
    for (std::int64_t row = 0; row < tile.rows.count; ++row)
      run_row(call, {tile.batch, tile.rows.part(row, 1), tile.columns}, k_range, scratch, sink);
  }

 private:
  static constexpr DType kType = sizeof(T) == 4 ? DType::f32 : DType::f64;
  static constexpr std::int64_t kBlockK = 256;  ///< f32 holds a sum of so many int8 products exactly.

  void run_row(const Call& call, const Block& tile, Range k_range, std::byte* scratch, Sink& sink) const {
    AccumulatorView accumulators{.pitch = pitch_};
    for (int panel = 0; panel < std::ssize(panels_); ++panel) {
      Accumulator* const row = reinterpret_cast<Accumulator*>(scratch + accumulators_at_) + panel * pitch_;
      for (std::int64_t column = 0; column < tile.columns.count; ++column) {
        row[column] =
            sum(call, panels_[panel], {tile.batch, tile.rows, tile.columns.part(column, 1)}, k_range);
      }
      accumulators.panels[panel] = reinterpret_cast<const std::byte*>(row);
    }
    sink.take(tile, accumulators);
  }

  [[nodiscard]] Accumulator sum(const Call& call, const PanelReader& right, const Block& element,
                                Range k_range) const {
    Accumulator total = 0;
    for (std::int64_t done = 0; done < k_range.count; done += kBlockK) {
      const Range block = k_range.part(done, kBlockK);
      T a[kBlockK];
      T b[kBlockK];
      left_.decode(call, {element.batch, element.rows, block}, {reinterpret_cast<std::byte*>(a)});
      right.decode(call, {element.batch, element.columns, block}, {reinterpret_cast<std::byte*>(b)});
      T partial = 0;
      for (std::int64_t k = 0; k < block.count; ++k) partial += a[k] * b[k];
      total += static_cast<std::conditional_t<std::is_integral_v<Accumulator>, std::int32_t, Accumulator>>(
          partial);
    }
    return total;
  }

  PanelReader left_;
  std::vector<PanelReader> panels_;
  std::int64_t pitch_;
  std::int64_t accumulators_at_;
};

}  // namespace

std::unique_ptr<TileProduct> make_naive_product(const lower::Step& step, const Machine& machine,
                                                const Schedule& schedule, MemoryPlan& scratch) {
  const auto make = [&]<class T, class Accumulator>(T, Accumulator) -> std::unique_ptr<TileProduct> {
    return std::make_unique<NaiveProduct<T, Accumulator>>(*step.product, *machine.simd.routines,
                                                          schedule.tile_columns, scratch);
  };
  switch (accumulator_type(*step.product)) {
    case DType::f64: return make(double{}, double{});
    case DType::i32: return make(float{}, std::uint32_t{});
    default: return make(float{}, float{});
  }
}

}  // namespace fusemm::cpu
