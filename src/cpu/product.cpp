#include "cpu/product.hpp"

namespace fusemm::cpu {

std::unique_ptr<TileProduct> make_product(const lower::Step& step, const Machine& machine,
                                          const Schedule& schedule, MemoryPlan& scratch) {
  if (step.product->segments.size() > 1) return make_segmented_product(step, machine, schedule, scratch);
  const auto make = schedule.loop == Schedule::Loop::naive   ? make_naive_product
                    : schedule.loop == Schedule::Loop::coded ? make_coded_product
                                                             : make_blocked_product;
  const lower::Groups* const groups = groups_of(step);
  if (groups == nullptr) return make(step, machine, schedule, scratch);
  Schedule within = schedule;
  if (groups->axis == lower::Groups::Axis::rows) within.tile_rows = schedule.group_rows;
  return make_grouped_product(step, within, make(step, machine, within, scratch));
}

}  // namespace fusemm::cpu
