#include "api/region.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "support/random.hpp"

namespace fusemm::api {
namespace {

StridedRegion random_region(test::Random& random) {
  StridedRegion region{0, random.pick({1, 2, 4}), {}};
  region.address = 4096 + region.element_bytes * random.below(24);
  for (int axis = random.below(4); axis > 0; --axis) {
    region.axes.push_back({random.between(2, 5), random.between(-14, 14)});
  }
  return region;
}

/// Every byte of every element, in order and with repeats.
std::vector<std::int64_t> bytes_in(const StridedRegion& region) {
  std::vector<std::int64_t> bytes;
  bytes.reserve(region.element_bytes);
  for (std::int64_t byte = 0; byte < region.element_bytes; ++byte) bytes.push_back(region.address + byte);
  for (const lower::Digit axis : region.axes) {
    const std::size_t count = bytes.size();
    for (std::size_t index = 0; index < count * (axis.extent - 1); ++index) {
      bytes.push_back(bytes[index] + axis.stride * region.element_bytes);
    }
  }
  std::sort(bytes.begin(), bytes.end());
  return bytes;
}

Overlap verdict(bool shares) { return shares ? Overlap::yes : Overlap::no; }

TEST(StridedRegion, OverlapsAgreeWithListingEveryByte) {
  int shared = 0;
  constexpr int kTrials = 5000;
  for (int seed = 0; seed < kTrials; ++seed) {
    test::Random random(seed);
    const StridedRegion a = random_region(random);
    const StridedRegion b = random_region(random);
    const auto of_a = bytes_in(a);
    const auto of_b = bytes_in(b);
    const bool shares = std::any_of(of_a.begin(), of_a.end(), [&](std::int64_t byte) {
      return std::binary_search(of_b.begin(), of_b.end(), byte);
    });
    shared += shares ? 1 : 0;
    ASSERT_EQ(overlap(a, b), verdict(shares)) << "seed " << seed;
    ASSERT_EQ(self_overlap(a), verdict(std::adjacent_find(of_a.begin(), of_a.end()) != of_a.end()))
        << "seed " << seed;
  }
  EXPECT_GT(shared, kTrials / 5);
  EXPECT_LT(shared, kTrials * 4 / 5);
}

TEST(StridedRegion, SlicesOfAHugeBufferAreDecided) {
  constexpr std::int64_t kRows = 50'000'000;
  constexpr std::int64_t kPitch = 6006;
  const auto columns = [](std::int64_t first, std::int64_t count, std::int64_t step) {
    return StridedRegion{2 * first, 2, {{count, step}, {kRows, kPitch}}};
  };
  EXPECT_EQ(overlap(columns(0, 3000, 1), columns(3000, 3006, 1)), Overlap::no);
  EXPECT_EQ(overlap(columns(0, 3001, 1), columns(3000, 3006, 1)), Overlap::yes);
  EXPECT_EQ(overlap(columns(0, 1500, 4), columns(1, 1000, 6)), Overlap::no);
  EXPECT_EQ(overlap(columns(6005, 3003, -2), columns(0, 3003, 2)), Overlap::no);
  EXPECT_EQ(self_overlap(columns(0, 1500, 4)), Overlap::no);
  EXPECT_EQ(self_overlap(columns(0, 6007, 1)), Overlap::yes);
  // Every fourth row and every sixth, one row apart.
  EXPECT_EQ(overlap({0, 2, {{kRows, 4 * kPitch}, {kPitch, 1}}},
                    {2 * kPitch, 2, {{kRows, 6 * kPitch}, {kPitch, 1}}}),
            Overlap::no);
}

TEST(StridedRegion, AHardSearchGivesUp) {
  test::Random random(1);
  StridedRegion region;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    region.axes.push_back({30, (random.between(1 << 24, 1 << 25) << 25) + random.below(1 << 25)});
  }
  EXPECT_EQ(self_overlap(region), Overlap::undecided);
}

}  // namespace
}  // namespace fusemm::api
