#include "api/region.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "core/dtype.hpp"
#include "core/integers.hpp"

namespace fusemm::api {
namespace {

constexpr int kSearchSteps = 1 << 18;

/// Any of 0, step, 2 * step, ..., most * step.
struct Multiples {
  std::int64_t step = 1;
  std::int64_t most = 0;
};

/// The largest step first. A term is merged into one with a smaller step that fills its gaps.
std::vector<Multiples> simplified(std::vector<Multiples> terms) {
  std::erase_if(terms, [](Multiples term) { return term.step == 0 || term.most == 0; });
  std::sort(terms.begin(), terms.end(), [](Multiples a, Multiples b) { return a.step < b.step; });
  std::vector<Multiples> kept;
  for (const Multiples term : terms) {
    const auto finer = std::find_if(kept.begin(), kept.end(), [&](Multiples other) {
      return term.step % other.step == 0 && term.step / other.step <= other.most + 1;
    });
    if (finer == kept.end()) {
      kept.push_back(term);
    } else {
      finer->most += term.step / finer->step * term.most;
    }
  }
  std::reverse(kept.begin(), kept.end());
  return kept;
}

/// Decides whether the terms, and anything from 0 to `slack`, can add up to a target.
class SumSearch {
 public:
  SumSearch(std::vector<Multiples> terms, std::int64_t slack)
      : terms_(simplified(std::move(terms))), tails_(terms_.size() + 1, {slack, 0}), slack_(slack) {
    for (std::size_t i = terms_.size(); i-- > 0;) {
      const Suffix next = tails_[i + 1];
      tails_[i] = {next.reach + terms_[i].step * terms_[i].most, std::gcd(next.divisor, terms_[i].step)};
    }
  }

  Overlap reaches(std::int64_t target, std::size_t first = 0) {
    if (target < 0 || target > tails_[first].reach) return Overlap::no;
    if (first == terms_.size()) return Overlap::yes;
    if (target % tails_[first].divisor > slack_) return Overlap::no;

    const Multiples term = terms_[first];
    const std::int64_t most = std::min(term.most, target / term.step);
    const std::int64_t least = least_to_try(target, first, most);
    for (std::int64_t count = most; count >= least; --count) {
      if (++steps_ > kSearchSteps) return Overlap::undecided;
      const Overlap found = reaches(target - count * term.step, first + 1);
      if (found != Overlap::no) return found;
    }
    return Overlap::no;
  }

 private:
  /// Of the terms from one on: their largest sum with the slack, and what divides all their steps.
  struct Suffix {
    std::int64_t reach = 0;
    std::int64_t divisor = 0;
  };

  /// A common multiple of this term's step and the next one's can move from that term to this. So if there is
  /// any solution, there is one with this count near its most, or with the next below such a multiple.
  [[nodiscard]] std::int64_t least_to_try(std::int64_t target, std::size_t first, std::int64_t most) const {
    const std::int64_t step = terms_[first].step;
    const auto leaving = [&](std::int64_t rest) {
      return ceil_div(std::max<std::int64_t>(target - rest, 0), step);
    };
    const std::int64_t least = leaving(tails_[first + 1].reach);
    if (first + 1 == terms_.size()) return least;
    const Multiples next = terms_[first + 1];
    const std::int64_t common = std::gcd(step, next.step);
    const std::int64_t small_rest =
        std::min(step / common - 1, next.most) * next.step + tails_[first + 2].reach;
    return std::max(least, std::min(most - next.step / common + 1, leaving(small_rest)));
  }

  std::vector<Multiples> terms_;
  std::vector<Suffix> tails_;
  std::int64_t slack_;
  int steps_ = 0;
};

}  // namespace

StridedRegion region_of(const TensorView& view) {
  StridedRegion region{reinterpret_cast<std::intptr_t>(view.data), bytes_of(view.dtype), {}};
  for (int axis = 0; axis < view.shape.size(); ++axis) {
    if (view.shape[axis] > 1) region.axes.push_back({view.shape[axis], view.strides[axis]});
  }
  return region;
}

StridedRegion region_of(const lower::Access& access, const void* base) {
  const std::int64_t bytes = bytes_of(access.dtype);
  StridedRegion region{reinterpret_cast<std::intptr_t>(base) + access.map.offset * bytes, bytes, {}};
  for (const lower::Digits* digits : {&access.map.batch, &access.map.row, &access.map.column}) {
    region.axes.insert(region.axes.end(), digits->begin(), digits->end());
  }
  if (access.lookup)
    region.axes.insert(region.axes.end(), access.lookup->digits.begin(), access.lookup->digits.end());
  return region;
}

// A byte is shared when the way up to it from a's lowest byte and the way down to it from b's highest add up
// to the distance between those two.
Overlap overlap(const StridedRegion& a, const StridedRegion& b) {
  std::vector<Multiples> terms;
  const auto farthest = [&](const StridedRegion& region, int direction) {
    std::int64_t address = region.address;
    for (const lower::Digit axis : region.axes) {
      const std::int64_t stride = axis.stride * region.element_bytes;
      if (stride * direction > 0) address += stride * (axis.extent - 1);
      terms.push_back({std::abs(stride), axis.extent - 1});
    }
    return address;
  };
  const std::int64_t lowest = farthest(a, -1);
  const std::int64_t highest = farthest(b, 1) + b.element_bytes - 1;
  return SumSearch(std::move(terms), a.element_bytes + b.element_bytes - 2).reaches(highest - lowest);
}

// Two elements meet when a step forward along one axis is undone by steps either way along the earlier ones.
Overlap self_overlap(const StridedRegion& region) {
  std::vector<Multiples> earlier;
  std::int64_t reach = 0;
  for (const lower::Digit axis : region.axes) {
    const std::int64_t step = std::abs(axis.stride);
    std::vector<Multiples> terms = earlier;
    terms.push_back({step, axis.extent - 2});
    const Overlap found = SumSearch(std::move(terms), 0).reaches(reach - step);
    if (found != Overlap::no) return found;
    earlier.push_back({step, 2 * (axis.extent - 1)});
    reach += step * (axis.extent - 1);
  }
  return Overlap::no;
}

}  // namespace fusemm::api
