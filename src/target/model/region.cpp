#include "target/model/region.hpp"

#include <algorithm>
#include <new>
#include <utility>

#include "core/dtype.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {

Region::Region(std::string name, std::byte* origin, DType dtype, const Dims& shape, const Dims& strides,
               Use use)
    : name_(std::move(name)), origin_(origin), background_(State::outside) {
  if (element_count(shape) == 0) return;
  bounds_.end = bytes_of(dtype);
  for (int axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? bounds_.begin : bounds_.end) += strides[axis] * (shape[axis] - 1) * bytes_of(dtype);
  }
  allocate_states();
  mark(0, 0, dtype, shape, strides, use == Use::input ? State::filled : State::vacant);
}

Region::Region(std::string name, std::byte* origin, std::int64_t bytes)
    : name_(std::move(name)),
      origin_(origin),
      bounds_{0, std::max<std::int64_t>(bytes, 0)},
      background_(State::vacant) {
  allocate_states();
}

Region::Region(std::string name, std::int64_t bytes) : Region(std::move(name), nullptr, bytes) {
  own_ = allocate(bounds_.end);
  origin_ = static_cast<std::byte*>(own_.get());
}

void Region::allocate_states() {
  states_.reset(static_cast<std::uint8_t*>(std::calloc(bounds_.end - bounds_.begin + 1, 1)));
  require(states_ != nullptr, "the host has no memory to track the {} bytes of {}",
          bounds_.end - bounds_.begin, name_);
}

void Region::mark(std::int64_t offset, int axis, DType dtype, const Dims& shape, const Dims& strides,
                  State state) {
  const std::int64_t size = bytes_of(dtype);
  if (axis == shape.size() || (axis + 1 == shape.size() && strides[axis] == 1)) {
    std::memset(states_at(offset), code_of(state), axis == shape.size() ? size : size * shape[axis]);
    return;
  }
  const std::int64_t count = strides[axis] == 0 ? 1 : shape[axis];
  for (std::int64_t i = 0; i < count; ++i)
    mark(offset + i * strides[axis] * size, axis + 1, dtype, shape, strides, state);
}

void Region::vacate(IndexRange range) {
  const std::int64_t begin = std::max(range.begin, bounds_.begin);
  const std::int64_t end = std::min(range.end, bounds_.end);
  if (begin < end) std::memset(states_at(begin), code_of(State::vacant), end - begin);
}

void Region::check_all_written() const {
  if (bounds_.empty()) return;
  const std::uint8_t* const first = states_.get();
  const auto* const gap = static_cast<const std::uint8_t*>(
      std::memchr(first, code_of(State::vacant), bounds_.end - bounds_.begin));
  if (gap != nullptr) fail("byte {} of {} is never written", gap - first + bounds_.begin, name_);
}

void Region::refuse(std::string_view access, std::int64_t offset, std::int64_t bytes, std::int64_t alignment,
                    State wanted) const {
  const std::string what = text("a {} of {} bytes at byte {} of {}", access, bytes, offset, name_);
  const bool is_inside = offset >= bounds_.begin && offset <= bounds_.end - bytes;
  require(is_inside && std::memchr(states_at(offset), code_of(State::outside), bytes) == nullptr,
          "{} is out of bounds", what);
  require(is_aligned(offset, alignment), "{} is misaligned: it needs {}-byte alignment", what, alignment);
  fail("{} meets bytes that {}", what,
       wanted == State::filled ? "were never written" : "are already written");
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  constexpr std::align_val_t kAlignment{1024};
  return {::operator new(bytes, kAlignment), [](void* address) { ::operator delete(address, kAlignment); }};
}

void check_areas(std::string_view memory, std::int64_t capacity, std::span<const Area> areas) {
  for (const Area& area : areas) {
    const IndexRange range{area.offset, area.offset + area.bytes};
    require(range.begin >= 0 && range.end <= capacity, "{} is over-full: {} takes bytes {} to {} of {}",
            memory, area.name, range.begin, range.end, capacity);
    require(area.offset % area.alignment == 0,
            "{} is misaligned in {}: it starts at byte {}, and needs {}-byte alignment", area.name, memory,
            area.offset, area.alignment);
    for (const Area& other : areas.first(&area - areas.data())) {
      require(!range.meets({other.offset, other.offset + other.bytes}), "{} and {} overlap in {}", other.name,
              area.name, memory);
    }
  }
}

}  // namespace fusemm::model
