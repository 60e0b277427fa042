#include "cpu/top_k.hpp"

#include <memory>
#include <new>
#include <type_traits>

#include "core/dtype.hpp"
#include "cpu/threads.hpp"

namespace fusemm::cpu {

using lower::RankedElement;

TopKFold::TopKFold(const lower::Step& step, const lower::Reduction& reduction, const Schedule& schedule,
                   MemoryPlan& scratch, MemoryPlan& shared)
    : step_(&step),
      positions_(&reduction.target),
      top_(reduction.top.value()),
      type_(lower::type_of(step.program[reduction.value])),
      threads_(schedule.threads),
      shares_(schedule.shares[2]),
      lists_at_(shared.reserve(shares_ * step.batches * step.rows * top_.count *
                               std::int64_t{sizeof(RankedElement)})),
      own_lists_at_(scratch.reserve(sizeof(void*))) {}

RankedElement* TopKFold::lists_of(const Call& call, std::int64_t share) const {
  return reinterpret_cast<RankedElement*>(call.shared + lists_at_) +
         share * step_->batches * step_->rows * top_.count;
}

std::span<RankedElement> TopKFold::list_at(RankedElement* lists, std::int64_t row) const {
  return {lists + row * top_.count, static_cast<std::size_t>(top_.count)};
}

void TopKFold::clear(const Call& call) const {
  for_each_task(threads_, shares_, [&](std::int64_t share, int /*thread*/) {
    std::uninitialized_fill(lists_of(call, share), lists_of(call, share + 1), RankedElement{});
  });
}

void TopKFold::begin(const Call& call, const std::array<std::int64_t, 3>& share, std::byte* scratch) const {
  new (scratch + own_lists_at_) RankedElement*(lists_of(call, share[2]));
}

template <class T>
void TopKFold::add_rows(const Block& strip, const simd::Strip& values, RankedElement* lists) const {
  constexpr bool kIsReal = std::is_floating_point_v<T>;
  for (std::int64_t row = 0; row < strip.rows.count; ++row) {
    const std::span list = list_at(lists, strip.batch * step_->rows + strip.rows.first + row);
    const T* const elements = static_cast<const T*>(values.data) + row * values.pitch;
    const RankedElement& last = list.back();
    // Nearly all elements are plainly worse than the last of a full list, and vector code finds those.
    for (std::int64_t first = 0; first < strip.columns.count; first += simd::kChunk) {
      const T* const chunk = elements + first * values.step;
      const std::int64_t count = std::min<std::int64_t>(simd::kChunk, strip.columns.count - first);
      const T bar = kIsReal ? static_cast<T>(last.value.real) : static_cast<T>(last.value.integer);
      int worse = 0;
      if (top_.largest) {
        for (std::int64_t at = 0; at < count; ++at) worse += chunk[at] < bar ? 1 : 0;
      } else {
        for (std::int64_t at = 0; at < count; ++at) worse += chunk[at] > bar ? 1 : 0;
      }
      if (worse == count && last.position >= 0) continue;
      for (std::int64_t at = 0; at < count; ++at) {
        const Element value = kIsReal ? Element{.real = static_cast<double>(chunk[at])}
                                      : Element{.integer = static_cast<std::int64_t>(chunk[at])};
        lower::insert_ranked(list, {value, strip.columns.first + first + at}, top_.largest);
      }
    }
  }
}

void TopKFold::add(const Block& strip, const simd::Strip& values, const simd::Strip& /*positions*/,
                   std::byte* scratch) const {
  RankedElement* const lists = *std::launder(reinterpret_cast<RankedElement**>(scratch + own_lists_at_));
  switch (type_) {
    case DType::f32: return add_rows<float>(strip, values, lists);
    case DType::f64: return add_rows<double>(strip, values, lists);
    case DType::i32: return add_rows<std::int32_t>(strip, values, lists);
    default: return add_rows<std::int64_t>(strip, values, lists);
  }
}

void TopKFold::finish(const Call& call) const {
  const lower::IndexMap& map = positions_->map;
  auto* const positions = reinterpret_cast<std::int64_t*>(call.address(*positions_));
  std::byte* const values = call.address({top_.values});
  for_each_task(threads_, threads_, [&](std::int64_t task, int /*thread*/) {
    const Range rows = share_of(step_->batches * step_->rows, threads_, task);
    for (std::int64_t row = rows.first; row < rows.end(); ++row) {
      const std::span list = list_at(lists_of(call, 0), row);
      for (std::int64_t share = 1; share < shares_; ++share) {
        for (const RankedElement& entry : list_at(lists_of(call, share), row))
          lower::insert_ranked(list, entry, top_.largest);
      }
      std::int64_t offset = row_offset(map, row / step_->rows, row % step_->rows);
      for (const RankedElement& entry : list) {
        store_element(values + offset * bytes_of(type_), entry.value, type_, type_);
        positions[offset++] = entry.position;
      }
    }
  });
}

}  // namespace fusemm::cpu
