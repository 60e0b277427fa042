// A whole tile's accumulators in memory, for the parts of a K split and for a product's segments.
#pragma once

#include "cpu/call.hpp"
#include "cpu/combine.hpp"
#include "cpu/machine.hpp"
#include "cpu/operand.hpp"
#include "cpu/schedule.hpp"

namespace fusemm::cpu {

class TileAccumulators final : public Sink {
 public:
  /// One panel after the other.
  struct Geometry {
    Geometry(const lower::Product& product, const Machine& machine, const Schedule& schedule)
        : type(accumulator_type(product)),
          copy(*machine.simd.routines, type, type),
          panels(product.panels()),
          pitch(round_up(schedule.tile_columns, simd::kChunk)),
          panel_bytes(schedule.tile_rows * pitch * copy.to_bytes()) {}

    [[nodiscard]] std::int64_t bytes() const { return panels * panel_bytes; }

    DType type;
    Mover copy;
    int panels;
    std::int64_t pitch;
    std::int64_t panel_bytes;
  };

  TileAccumulators(const Geometry& geometry, const Block& tile, std::byte* memory)
      : geometry_(geometry), tile_(tile), memory_(memory) {}

  /// From now on, what it takes is added to what the memory holds.
  void start_adding() { adds_ = true; }

  [[nodiscard]] Target destination(const Block& block) const override {
    return adds_ || geometry_.panels > 1 ? Target{} : start_of(block, 0);
  }

  void take(const Block& block, const AccumulatorView& taken) override {
    if (adds_) return update(block, taken, [](auto own, auto term) { return own + term; });
    for (int panel = 0; panel < geometry_.panels; ++panel)
      geometry_.copy.move({taken.panels[panel], taken.pitch}, start_of(block, panel), block.extent());
  }

  void scale(double factor) {
    if (!adds_ || factor == 1) return;
    update(tile_, view(), [factor](auto own, auto) { return own * static_cast<decltype(own)>(factor); });
  }

  [[nodiscard]] AccumulatorView view() const {
    return {{memory_, geometry_.panels > 1 ? memory_ + geometry_.panel_bytes : nullptr}, geometry_.pitch};
  }

 private:
  [[nodiscard]] Target start_of(const Block& block, int panel) const {
    return Target{memory_ + panel * geometry_.panel_bytes, geometry_.pitch}.from(
        block.rows.first - tile_.rows.first, block.columns.first - tile_.columns.first,
        geometry_.copy.to_bytes());
  }

  template <class Formula>
  void update(const Block& block, const AccumulatorView& terms, Formula formula) {
    for (int panel = 0; panel < geometry_.panels; ++panel)
      combine(geometry_.type, start_of(block, panel), {terms.panels[panel], terms.pitch}, block.extent(),
              formula);
  }

  const Geometry& geometry_;
  Block tile_;
  std::byte* memory_;
  bool adds_ = false;
};

}  // namespace fusemm::cpu
