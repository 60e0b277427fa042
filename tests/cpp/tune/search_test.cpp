// The search, on a device whose kernels and clock are the test's own.
#include "tune/search.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "tune/copies.hpp"
#include "tune/race.hpp"
#include "tune/run_off.hpp"

namespace fusemm::tune {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

enum class Flaw : std::uint8_t { none, rounding, unfit, no_compile, no_launch, wrong, unwritten, stray };

struct FakeEntrant {
  double seconds = 1;
  Flaw flaw = Flaw::none;
};

constexpr int kRows = 4;
constexpr int kColumns = 3;
constexpr int kPitch = 5;

class FakeKernel final : public target::Kernel {
 public:
  FakeKernel(FakeEntrant entrant, double& clock) : entrant_(entrant), clock_(clock) {}

  [[nodiscard]] const lower::Pipeline& pipeline() const override { return pipeline_; }
  [[nodiscard]] std::size_t workspace_bytes() const override { return 0; }
  [[nodiscard]] std::shared_ptr<void> allocate_workspace() const override { return nullptr; }
  [[nodiscard]] Plan describe() const override { return {}; }
  void compile(bool /*works_in_place*/) const override {
    if (entrant_.flaw == Flaw::no_compile) throw LaunchError("no compile\nand a long log");
  }
  void run(const target::Arguments& arguments) const override {
    if (entrant_.flaw == Flaw::no_launch) throw LaunchError("no launch");
    auto* const result = static_cast<float*>(arguments.results[0]);
    for (int index = entrant_.flaw == Flaw::unwritten ? 1 : 0; index < kRows * kColumns; ++index) {
      result[index / kColumns * kPitch + index % kColumns] = static_cast<float>(index);
    }
    if (entrant_.flaw == Flaw::rounding) result[0] = 1e-5F;
    if (entrant_.flaw == Flaw::wrong) result[1] = 2;
    if (entrant_.flaw == Flaw::stray) result[kColumns] = 0;
    clock_ += entrant_.seconds;
  }

 private:
  FakeEntrant entrant_;
  double& clock_;
  lower::Pipeline pipeline_;
};

/// Each candidate's number is its `stages`.
class FakeDevice : public Planner, public Rig {
 public:
  explicit FakeDevice(std::vector<FakeEntrant> entrants) : entrants_(std::move(entrants)) {}

  [[nodiscard]] std::string machine() const override { return "fake"; }
  [[nodiscard]] lower::Capabilities capabilities(const Options&) const override { return {}; }
  [[nodiscard]] std::vector<Choices> candidates(const lower::Problem&, const Options&) const override {
    std::vector<Choices> all;
    for (int index = 0; index < std::ssize(entrants_); ++index) all.push_back({{.stages = index}});
    return all;
  }
  [[nodiscard]] std::unique_ptr<target::Kernel> make_kernel(const lower::Problem&, const Options&,
                                                            const Choices& choices) const override {
    const FakeEntrant entrant = entrants_[*choices[0].stages];
    if (entrant.flaw == Flaw::unfit) throw Unsupported("unfit");
    return std::make_unique<FakeKernel>(entrant, clock);
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override { return host_->allocate(bytes); }
  void fill(void* address, std::size_t bytes, unsigned char value) override {
    host_->fill(address, bytes, value);
  }
  void copy(void* to, const void* from, std::size_t bytes) override { host_->copy(to, from, bytes); }
  [[nodiscard]] int runs_in_a_row() const override { return 3; }
  [[nodiscard]] double settling_seconds() const override { return 0.01; }
  std::vector<double> time(std::span<const std::function<void()>> runs) override {
    std::vector<double> seconds;
    for (const auto& run : runs) {
      clock = 0;
      run();
      seconds.push_back(clock);
    }
    return seconds;
  }

  mutable double clock = 0;

 private:
  std::vector<FakeEntrant> entrants_;
  std::unique_ptr<Rig> host_ = rig_for(Device::cpu(), nullptr);
};

Record search_among(std::vector<FakeEntrant> entrants) {
  ir::Builder builder;
  const Value a = builder.tensor("a", DType::f32, {kRows, 1});
  const Value b = builder.tensor("b", DType::f32, {1, kColumns});
  const lower::Problem problem{builder.finish({matmul(a, b)}), {{{1, 1}}, {{1, 1}}}, {{{kPitch, 1}, 4}}};
  FakeDevice device(std::move(entrants));
  std::array<float, kRows> values{};
  const std::array<void*, 2> tensors{values.data(), values.data()};
  return search(device, device, problem, {}, {.tensors = tensors}).record;
}

TEST(Search, TheFastestRightCandidateWinsAndTheWrongAreReported) {
  const Record record = search_among({{5},
                                      {1, Flaw::unfit},
                                      {1, Flaw::no_compile},
                                      {1, Flaw::no_launch},
                                      {1, Flaw::wrong},
                                      {1, Flaw::unwritten},
                                      {1, Flaw::stray},
                                      {4, Flaw::rounding},
                                      {6}});
  EXPECT_EQ(to_string(record.choices), "stages=7");
  EXPECT_EQ(std::tuple(record.microseconds, record.untuned_microseconds, record.timed),
            std::tuple(4e6, 5e6, 3));
  EXPECT_THAT(record.skipped, ElementsAre("stages=2: no compile", "stages=3: no launch",
                                          HasSubstr("stages=4: result 0 is wrong in 1 of"),
                                          HasSubstr("stages=5: result 0"), HasSubstr("stages=6: result 0")));
}

TEST(Search, TheCostModelsChoiceWinsATieAndMustWork) {
  EXPECT_EQ(to_string(search_among({{1}, {0.995}}).choices), "stages=0");
  EXPECT_THROW(search_among({{1, Flaw::no_compile}, {1}}), LaunchError);
  EXPECT_THROW(search_among({{1, Flaw::no_launch}, {1}}), LaunchError);
}

TEST(InputCopies, KeepValuesAndAlignmentAndReadNoGaps) {
  ir::Builder builder;
  const Value a = builder.tensor("a", DType::f32, {3});
  lower::Problem problem{builder.finish({-a}), {{{-1}, 8}}, {{{1}}}};
  alignas(16) std::array<float, 3> values{1, 2, 3};
  const std::array<void*, 1> tensors{&values[2]};
  FakeDevice device({});
  const InputCopies copies = copy_inputs(device, problem, tensors);
  ASSERT_EQ(copies.sets.size(), 3);
  const auto* const last = static_cast<const float*>(copies.sets[2][0]);
  EXPECT_NE(last, tensors[0]);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(last) % 16, 8);
  EXPECT_EQ(std::tuple(last[0], last[-1], last[-2]), std::tuple(3, 2, 1));

  problem.arguments[0].strides = {2};
  EXPECT_THAT(copy_inputs(device, problem, tensors).sets, ElementsAre(ElementsAre(tensors[0])));
}

TEST(InputCopies, AreEnoughToOverflowTheCache) {
  struct Cached : FakeDevice {
    using FakeDevice::FakeDevice;
    [[nodiscard]] std::int64_t rotated_bytes() const override { return 1000; }
  } const device(std::vector<FakeEntrant>{});
  EXPECT_EQ(sets_to_rotate(device, 0), 32);
  EXPECT_EQ(sets_to_rotate(device, 101), 10);
  EXPECT_EQ(sets_to_rotate(device, 1000), 3);
  EXPECT_EQ(sets_to_rotate(device, 1 << 30), 1);
}

TEST(Race, IgnoresOutliersAndDriftAndDropsTheHopeless) {
  FakeDevice device({});
  std::array<int, 3> runs{};
  const auto entrant = [&](int index, double seconds) {
    return std::function<void()>([&, index, seconds] {
      const double drift = 1 + ++runs[index] / 10.0;
      device.clock = index == 1 && runs[index] % 10 == 2 ? 1000 : seconds * drift;
    });
  };
  const std::vector<double> times =
      race(device, std::array{entrant(0, 1.2), entrant(1, 1), entrant(2, 2)}, 1e9);
  EXPECT_TRUE(times[1] < times[0] && times[0] < times[2]);
  EXPECT_THAT(runs, ElementsAre(100, 100, 3));
}

/// It throttles once it has run for a while.
Entrant throttling(FakeDevice& device, double cool, double hot) {
  return {[&device, cool, hot] { device.clock += device.clock > 0.002 ? hot : cool; }, cool};
}

TEST(RunOff, OneFamilyDoesNotFillTheField) {
  FakeDevice device({});
  std::vector entrants(6, throttling(device, 1e-3, 1.1e-3));
  entrants.push_back(throttling(device, 1.05e-3, 1e-3));
  entrants.back().family = 1;
  EXPECT_EQ(run_off(device, entrants).winner, 6);
}

TEST(RunOff, LongTurnsDecideBetweenCloseEntrants) {
  FakeDevice device({});
  const Entrant steady = throttling(device, 1e-3, 1e-3);
  const Entrant sprinter = throttling(device, 0.95e-3, 1.1e-3);
  const Entrant stayer = throttling(device, 1.02e-3, 0.9e-3);
  const Entrant slow = throttling(device, 2e-3, 1e-4);

  const Standings kept = run_off(device, std::array{steady, sprinter, slow});
  EXPECT_EQ(kept.winner, 0);
  EXPECT_NEAR(kept.seconds[0], 1e-3, 1e-9);
  EXPECT_GT(kept.seconds[1], 1e-3);
  EXPECT_EQ(kept.seconds[2], 2e-3);
  EXPECT_EQ(run_off(device, std::array{steady, sprinter, stayer}).winner, 2);
  EXPECT_EQ(run_off(device, std::array{slow, sprinter, stayer}).winner, 2);
  EXPECT_EQ(run_off(device, std::array{slow, sprinter}).winner, 1);
}

TEST(RunOff, AGainWithinTheNoiseChangesNothing) {
  FakeDevice device({});
  const auto winner_against = [&](double mean, double swing) {
    int runs = 0;
    const Entrant noisy{[&] { device.clock += mean + (runs++ % 2 == 0 ? swing : -swing); }, mean};
    return run_off(device, std::array{throttling(device, 1, 1), noisy}).winner;
  };
  EXPECT_EQ(winner_against(0.97, 0.08), 0);
  EXPECT_EQ(winner_against(0.97, 0.01), 1);
  EXPECT_EQ(winner_against(0.995, 0), 0);
}

TEST(Key, BucketsAreFewAndNearTheirSizes) {
  std::vector<std::int64_t> buckets;
  for (std::int64_t size = 1; size <= 8192; ++size) {
    const std::int64_t bucket = bucket_of(size);
    ASSERT_TRUE(size <= bucket && bucket < (size <= 128 ? 2 * size : size + size / 4)) << size;
    if (bucket == size) buckets.push_back(bucket);
  }
  EXPECT_EQ(buckets.size(), 32);
}

}  // namespace
}  // namespace fusemm::tune
