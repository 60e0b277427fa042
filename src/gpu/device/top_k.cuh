// Top-k of each row. The lanes that share a row hold its sorted list between them. Once a list has seen a few
// tiles, nearly all elements cost one comparison with its last entry.
#pragma once

#include "gpu/device/port.cuh"
#include "gpu/device/reducers.cuh"

namespace fusemm::device {

/// NaN ranks above every number, and of a tie the lowest position comes first.
template <class T, class Position, int kLength, bool kLargest>
struct TopOrder {
  using Value = T;
  using State = reducer::Located<T, Position>;
  static constexpr int kCount = kLength;

  /// An unused entry, which ranks after every element.
  static FUSEMM_INLINE State empty() {
    if constexpr (kLargest) {
      return {reducer::lowest<T>(), reducer::highest<Position>()};
    } else if constexpr (kReal<T>) {
      return {not_a_number(), reducer::highest<Position>()};
    } else {
      return {reducer::highest<T>(), reducer::highest<Position>()};
    }
  }
  static FUSEMM_INLINE bool is_empty(State entry) { return entry.position == reducer::highest<Position>(); }

  static FUSEMM_INLINE bool precedes(State a, State b) {
    return beats(a.value, b.value) | (!beats(b.value, a.value) & (a.position < b.position));
  }
  /// In one instruction: true if `a` beats `b`, and also if either is NaN.
  static FUSEMM_INLINE bool may_beat(T a, T b) { return !(kLargest ? a <= b : a >= b); }
  /// The same, with ties.
  static FUSEMM_INLINE bool may_match(T a, T b) { return !(kLargest ? a < b : a > b); }

 private:
  static FUSEMM_INLINE bool beats(T a, T b) { return may_beat(a, b) & (kLargest ? b == b : a == a); }
};

/// One lane's part of a list that `kLanes` neighbouring lanes share. All lanes of a warp make each call.
template <class Order, int kLanes>
class TopList {
 public:
  using Entry = typename Order::State;

  FUSEMM_INLINE void clear() {
#pragma unroll
    for (Entry& entry : entries_) entry = Order::empty();
  }

  /// Calls visit(rank, entry) for each of the lane's own.
  template <class Visit>
  FUSEMM_INLINE void each_entry(Visit visit) {
#pragma unroll
    for (int index = 0; index < kEach; ++index) {
      const int rank = own_lane() * kEach + index;
      if (rank < Order::kCount) visit(rank, entries_[index]);
    }
  }

  /// What an element must precede to enter.
  FUSEMM_INLINE Entry last() const {
    return from_lane(entries_[(Order::kCount - 1) % kEach], first_lane() + (Order::kCount - 1) / kEach);
  }

  /// Inserts the candidate of the first lane that has one, and says whether that was this lane.
  FUSEMM_INLINE bool take_one(u32 lanes_with_one, Entry candidate) {
    const u32 offering = lanes_with_one >> first_lane() & kAllLanes >> (tile::kWarpSize - kLanes);
    const int source_lane = first_lane() + __ffs(offering) - 1;
    const Entry given = from_lane(candidate, source_lane);
    const Entry of_lane_before = from_lane(entries_[kEach - 1], lane_index() - 1);
    bool moves = offering != 0 & Order::precedes(given, entries_[kEach - 1]);
#pragma unroll
    for (int index = kEach - 1; index >= 0; --index) {
      const Entry before = index > 0 ? entries_[index - 1] : of_lane_before;
      const bool moves_before = offering != 0 & (index > 0 | own_lane() > 0) & Order::precedes(given, before);
      entries_[index] = choose(moves_before, before, choose(moves, given, entries_[index]));
      moves = moves_before;
    }
    return source_lane == lane_index();
  }

 private:
  static constexpr int kEach = (Order::kCount + kLanes - 1) / kLanes;

  static FUSEMM_INLINE int own_lane() { return lane_index() % kLanes; }
  static FUSEMM_INLINE int first_lane() { return lane_index() - own_lane(); }
  static FUSEMM_INLINE Entry choose(bool condition, Entry a, Entry b) {
    return {condition ? a.value : b.value, condition ? a.position : b.position};
  }

  Entry entries_[kEach];
};

/// The port. A list lies in memory between the tiles of a sweep, and each lane reads back what it wrote.
template <class Spec, class Order, class Lists>
struct TopKSelection : SinkPort<Spec, typename Order::Value> {
  using Base = PortBase<Spec>;
  using Here = typename Base::Here;

  FUSEMM_INLINE void begin(Here here) {
    const bool goes_on = here.sweep_slot().goes_on;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      lists_[i].clear();
      if (goes_on && here.has_row(row(here, i)))
        lists_[i].each_entry([list = in_memory(here, i)](int rank, Entry& entry) { entry = list[rank]; });
    }
  }

  FUSEMM_INLINE void start(Here) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) lasts_[i] = lists_[i].last();
  }

  FUSEMM_INLINE void write(Here here, Subtile subtile, u32) {
#pragma unroll
    for (int i = 0; i < Base::kSubtileRows; ++i) {
      // All that the list holds lies further left, so a tie does not enter it.
      const Entry last = lasts_[subtile.row_block * Base::kSubtileRows + i];
      bool may_enter = Order::is_empty(last);
#pragma unroll
      for (const auto value : this->values[i]) may_enter |= Order::may_beat(value, last.value);
      if (__any_sync(kAllLanes, may_enter)) admit(here, subtile, i);
    }
  }

  FUSEMM_INLINE void finish(Here here) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (here.has_row(row(here, i)))
        lists_[i].each_entry([list = in_memory(here, i)](int rank, Entry& entry) { list[rank] = entry; });
    }
  }

 private:
  using Entry = typename Order::State;
  static constexpr tile::AxisMap kColumns = Spec::kShape.map.columns;
  static constexpr int kRows = Base::kSubtileRows * Base::kRowBlocks;
  /// In a wide subtile, it pays to test the waiting elements again after each insertion.
  static constexpr bool kTestsAgain = kColumns.span() > 64;
  static_assert(Base::kSubtileColumns <= 32);

  static FUSEMM_INLINE auto row(Here here, int i) {
    return here.row(i / Base::kSubtileRows, i % Base::kSubtileRows);
  }
  static FUSEMM_INLINE Entry* in_memory(Here here, int i) {
    return Lists::base(here.params) +
           Lists::offset(here.params, here.batch, row(here, i), here.column_slot());
  }

  /// A bit for each of the thread's elements of the row that passes.
  template <class Test>
  FUSEMM_INLINE u32 those_that(int i, Test test) const {
    u32 bits = 0;
#pragma unroll
    for (int j = 0; j < Base::kSubtileColumns; ++j) bits |= test(j, this->values[i][j]) ? 1U << j : 0;
    return bits;
  }

  FUSEMM_INLINE void admit(Here here, Subtile subtile, int i) {
    auto& list = lists_[subtile.row_block * Base::kSubtileRows + i];
    Entry& last = lasts_[subtile.row_block * Base::kSubtileRows + i];
    u32 waiting = those_that(i, [&](int j, auto value) {
      const bool exists =
          !Spec::kShape.ragged_columns || here.has_column(here.column(subtile.column_block, j));
      return exists & (Order::is_empty(last) | Order::may_beat(value, last.value));
    });
#pragma unroll 1
    for (u32 lanes; (lanes = __ballot_sync(kAllLanes, waiting != 0)) != 0;) {
      const int next = __ffs(waiting) - 1;
      auto value = this->values[i][0];
#pragma unroll
      for (int j = 1; j < Base::kSubtileColumns; ++j) value = j == next ? opaque(this->values[i][j]) : value;
      if (list.take_one(lanes, {value, here.column(subtile.column_block, next)})) waiting &= waiting - 1;
      if constexpr (kTestsAgain) {
        last = list.last();
        waiting &= those_that(i, [&](int, auto other) { return Order::may_match(other, last.value); });
      }
    }
    last = list.last();
  }

  TopList<Order, kColumns.lanes> lists_[kRows];
  Entry lasts_[kRows];
};

/// In the second kernel, a warp merges the lists of one row. The values' address follows that of `Positions`.
template <class Order, class Lists, class Positions, class Params>
FUSEMM_INLINE void merge_lists(const Params& params, const tile::FoldParams& fold) {
  using Entry = typename Order::State;
  const i64 output = i64{static_cast<int>(blockIdx.x) - fold.first_block} * fold.width + warp_index();
  if (output >= fold.outputs) return;
  const i64 entries = fold.slots * Order::kCount;
  const Entry* const lists = Lists::base(params) + output * entries;

  TopList<Order, tile::kWarpSize> merged;
  merged.clear();
  merged.each_entry([&](int rank, Entry& entry) { entry = lists[rank]; });
  for (i64 first = Order::kCount; first < entries; first += tile::kWarpSize) {
    const Entry own = first + lane_index() < entries ? lists[first + lane_index()] : Order::empty();
    bool waits = true;
    for (u32 lanes; (lanes = __ballot_sync(kAllLanes, waits &= Order::precedes(own, merged.last()))) != 0;)
      waits &= !merged.take_one(lanes, own);
  }

  const i64 offset = Positions::offset(params, 0, i64{0}, output);
  merged.each_entry([&](int rank, Entry& entry) {
    Positions::base(params)[offset + rank] = entry.position;
    global_at<typename Order::Value>(params, Positions::kRef.slot + 1)[offset + rank] = entry.value;
  });
}

}  // namespace fusemm::device
