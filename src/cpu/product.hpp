// The ways to compute the accumulators of one tile.
#pragma once

#include <cstddef>
#include <memory>

#include "cpu/call.hpp"
#include "cpu/machine.hpp"
#include "cpu/memory.hpp"
#include "cpu/schedule.hpp"

namespace fusemm::cpu {

class TileProduct {
 public:
  virtual ~TileProduct() = default;

  /// Before a thread's first tile of a call. What its scratch memory kept from earlier tiles is then stale.
  virtual void forget(std::byte* /*scratch*/) const {}

  /// Sums over `k_range`, and gives every element of `tile` to `sink` once. `scratch` is the thread's own.
  virtual void run(const Call& call, const Block& tile, Range k_range, std::byte* scratch,
                   Sink& sink) const = 0;
};

/// Each reserves its scratch memory, and keeps a reference to the step, which has one segment.
std::unique_ptr<TileProduct> make_blocked_product(const lower::Step& step, const Machine& machine,
                                                  const Schedule& schedule, MemoryPlan& scratch);
std::unique_ptr<TileProduct> make_naive_product(const lower::Step& step, const Machine& machine,
                                                const Schedule& schedule, MemoryPlan& scratch);
std::unique_ptr<TileProduct> make_coded_product(const lower::Step& step, const Machine& machine,
                                                const Schedule& schedule, MemoryPlan& scratch);

/// For a step with groups. `each` multiplies within one, on tiles of this schedule.
std::unique_ptr<TileProduct> make_grouped_product(const lower::Step& step, const Schedule& schedule,
                                                  std::unique_ptr<TileProduct> each);

/// For a step with several segments. Each gets a product of its own.
std::unique_ptr<TileProduct> make_segmented_product(const lower::Step& step, const Machine& machine,
                                                    const Schedule& schedule, MemoryPlan& scratch);

/// Whichever of those the step and its schedule call for.
std::unique_ptr<TileProduct> make_product(const lower::Step& step, const Machine& machine,
                                          const Schedule& schedule, MemoryPlan& scratch);

}  // namespace fusemm::cpu
