// What the parts of a step share while it runs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/mover.hpp"
#include "cpu/patch.hpp"
#include "cpu/prefetch.hpp"
#include "target/indices.hpp"
#include "target/kernel.hpp"

namespace fusemm::cpu {

struct Call {
  const lower::Pipeline& pipeline;
  const target::Arguments& arguments;
  std::byte* shared;  ///< The part of the workspace that follows the temporaries.

  [[nodiscard]] std::byte* address(const lower::Access& access) const {
    return target::address_of(access.buffer, pipeline, arguments);
  }

  [[nodiscard]] std::int64_t index_at(lower::Buffer buffer, DType dtype, std::int64_t offset) const {
    return target::read_index(target::address_of(buffer, pipeline, arguments), dtype, offset);
  }
};

/// The products of a block with each panel, as strips.
struct AccumulatorView {
  std::array<const std::byte*, 2> panels{};
  std::int64_t pitch = 0;
};

/// Where finished accumulators go.
class Sink {
 public:
  virtual ~Sink() = default;

  /// Names the memory that taking `block` will touch.
  virtual void expect(const Block& /*block*/, PrefetchQueue& /*queue*/) const {}
  /// Where the accumulators of `block` belong, in rows of adjacent elements, if taking them would only copy
  /// them. Accumulators that are written there need not be taken. Null if there is no such place.
  [[nodiscard]] virtual Target destination(const Block& /*block*/) const { return {}; }
  virtual void take(const Block& block, const AccumulatorView& accumulators) = 0;
};

}  // namespace fusemm::cpu
