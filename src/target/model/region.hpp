// Memory that knows, for each byte, whether it may be read or written.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <span>
#include <string>

#include "lower/problem.hpp"

namespace fusemm::model {

/// Offsets from `begin` up to `end`.
struct IndexRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] bool empty() const { return begin >= end; }
  [[nodiscard]] bool meets(IndexRange other) const {
    return !empty() && !other.empty() && begin < other.end && other.begin < end;
  }
  void include(IndexRange other) {
    *this = empty() ? other : IndexRange{std::min(begin, other.begin), std::max(end, other.end)};
  }
};

/// A byte is written once, and can be read from then on. Offsets count bytes.
class Region {
 public:
  enum class Use : bool { input, output };

  /// The elements of a tensor. The gaps between them are out of bounds.
  Region(std::string name, std::byte* origin, DType dtype, const Dims& shape, const Dims& strides, Use use);
  /// Memory that holds nothing yet.
  Region(std::string name, std::byte* origin, std::int64_t bytes);
  /// The same, in a buffer of its own.
  Region(std::string name, std::int64_t bytes);

  [[nodiscard]] const std::string& name() const { return name_; }

  const std::byte* read(std::int64_t offset, std::int64_t bytes, std::int64_t alignment) {
    if (!admits(offset, bytes, alignment, State::filled) &&
        !admits_reopened(offset, bytes, alignment, State::filled))
      refuse("read", offset, bytes, alignment, State::filled);
    was_read_.include({offset, offset + bytes});
    return origin_ + offset;
  }

  /// The caller fills the bytes.
  std::byte* write(std::int64_t offset, std::int64_t bytes, std::int64_t alignment) {
    if (!admits(offset, bytes, alignment, State::vacant) &&
        !admits_reopened(offset, bytes, alignment, State::vacant))
      refuse("write", offset, bytes, alignment, State::vacant);
    std::memset(states_at(offset), code_of(State::filled), bytes);
    was_written_.include({offset, offset + bytes});
    return origin_ + offset;
  }

  /// Forgets what a part of a solid region holds, so that it can be written again.
  void vacate(IndexRange range);
  /// Lets an element be written once more, if it has been written.
  void reopen(std::int64_t offset, std::int64_t bytes) {
    if (admits(offset, bytes, 1, State::filled))
      std::memset(states_at(offset), code_of(State::reopened), bytes);
  }
  [[nodiscard]] bool is_aligned(std::int64_t offset, std::int64_t alignment) const {
    return ((reinterpret_cast<std::uintptr_t>(origin_) + offset) & (alignment - 1)) == 0;
  }
  [[nodiscard]] bool spans(std::int64_t offset) const { return bounds_.meets({offset, offset + 1}); }
  void check_all_written() const;

  /// What has been touched since the last forget_accesses().
  [[nodiscard]] IndexRange was_read() const { return was_read_; }
  [[nodiscard]] IndexRange was_written() const { return was_written_; }
  void forget_accesses() { was_read_ = was_written_ = {}; }

 private:
  enum class State : std::uint8_t { outside, vacant, filled, reopened };
  struct Free {
    void operator()(void* address) const { std::free(address); }
  };

  /// A state is stored XOR the commonest one, so that untouched pages of states stay zero and cost no memory.
  [[nodiscard]] std::uint8_t code_of(State state) const {
    return static_cast<std::uint8_t>(state) ^ static_cast<std::uint8_t>(background_);
  }
  [[nodiscard]] std::uint8_t* states_at(std::int64_t offset) const {
    return states_.get() + (offset - bounds_.begin);
  }

  [[nodiscard]] bool admits(std::int64_t offset, std::int64_t bytes, std::int64_t alignment,
                            State state) const {
    if (offset < bounds_.begin || offset > bounds_.end - bytes || !is_aligned(offset, alignment))
      return false;
    const std::uint8_t* const states = states_at(offset);
    const std::uint8_t wanted = code_of(state);
    std::uint64_t differences = 0;
    std::int64_t at = 0;
    for (std::uint64_t eight = 0; at + 8 <= bytes; at += 8) {
      std::memcpy(&eight, states + at, sizeof eight);
      differences |= eight ^ (wanted * (~std::uint64_t{0} / 0xff));
    }
    for (; at < bytes; ++at) differences |= states[at] ^ wanted;
    return differences == 0;
  }

  /// The same, where bytes that are reopened count as in either state.
  [[nodiscard]] bool admits_reopened(std::int64_t offset, std::int64_t bytes, std::int64_t alignment,
                                     State state) const {
    bool found = is_aligned(offset, alignment);
    for (std::int64_t at = offset; at < offset + bytes; ++at)
      found = found && (admits(at, 1, 1, state) || admits(at, 1, 1, State::reopened));
    return found;
  }

  [[noreturn]] void refuse(std::string_view access, std::int64_t offset, std::int64_t bytes,
                           std::int64_t alignment, State wanted) const;
  void allocate_states();
  void mark(std::int64_t offset, int axis, DType dtype, const Dims& shape, const Dims& strides, State state);

  std::string name_;
  std::shared_ptr<void> own_;
  std::byte* origin_;
  IndexRange bounds_;
  State background_;
  std::unique_ptr<std::uint8_t, Free> states_;
  IndexRange was_read_;
  IndexRange was_written_;
};

/// Aligned enough for any access.
std::shared_ptr<void> allocate(std::size_t bytes);

/// One of the things that share an on-chip memory.
struct Area {
  std::string name;
  std::int64_t offset = 0;
  std::int64_t bytes = 0;
  std::int64_t alignment = 1;
};

/// Fails unless the areas are aligned, lie apart, and fit in `capacity` bytes.
void check_areas(std::string_view memory, std::int64_t capacity, std::span<const Area> areas);

}  // namespace fusemm::model
