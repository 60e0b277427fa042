// The inner loops of each SIMD level, against the scalar definitions.
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "cpu/levels.hpp"
#include "cpu/mover.hpp"
#include "lower/interpret.hpp"
#include "support/random.hpp"

namespace fusemm::cpu {
namespace {

using ir::Op;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kRegisterTypes = {DType::f32, DType::f64, DType::i32, DType::i64};

/// Elements of any type, with padding to whole chunks.
class Elements {
 public:
  Elements(DType dtype, std::int64_t size)
      : dtype_(dtype), size_(size), words_(round_up(size, simd::kChunk)) {}
  Elements(DType dtype, const std::vector<double>& values) : Elements(dtype, std::ssize(values)) {
    for (std::int64_t i = 0; i < size_; ++i) store_element(at(i), {values[i]}, DType::f64, dtype);
  }

  [[nodiscard]] std::int64_t size() const { return size_; }
  std::byte* at(std::int64_t index) {
    return reinterpret_cast<std::byte*>(words_.data()) + index * bytes_of(dtype_);
  }
  Element operator[](std::int64_t index) { return load_element(at(index), dtype_); }

 private:
  DType dtype_;
  std::int64_t size_;
  std::vector<std::int64_t> words_;
};

bool same(Element a, Element b) {
  return a.integer == b.integer &&
         (std::isnan(a.real) ? std::isnan(b.real)
                             : a.real == b.real && std::signbit(a.real) == std::signbit(b.real));
}

/// Within `ulps` of the last place, where a subnormal's last place is the smallest number.
bool close(Element got, Element want, DType type, double ulps) {
  if (ulps == 0 || !std::isfinite(want.real)) return same(got, want);
  const double last_place = type == DType::f32 ? std::max(std::abs(want.real) * 0x1p-23, 0x1p-149)
                                               : std::max(std::abs(want.real) * 0x1p-52, 0x1p-1074);
  return got.integer == want.integer && std::abs(got.real - want.real) <= ulps * last_place;
}

std::vector<double> with_negatives(std::vector<double> values) {
  for (std::size_t i = 0, count = values.size(); i < count; ++i) values.push_back(-values[i]);
  return values;
}

std::vector<double> special_values() {
  return with_negatives({0,          0.5,        1,         1.5,        2,      2.5,      3,
                         127.5,      128,        255.5,     448,        464.1,  65519,    65520,
                         0x1p23 + 1, 0x1p24 + 1, 0x1p31,    0x1p52 + 1, 0x1p63, 0x1p-149, 0x1p-1074,
                         3.4e38,     1.7e308,    kInfinity, kNotANumber});
}

/// Every binade, the stretches where the functions bend, overflow or vanish, and the zeros of sin and cos.
std::vector<double> whole_range(DType type) {
  std::vector<double> values = special_values();
  test::Random random(1);
  const auto fraction = [&] { return static_cast<double>(random.below(1 << 30)) * 0x1p-30; };
  const int exponents = type == DType::f32 ? 150 : 1075;
  for (int exponent = -exponents; exponent < exponents; ++exponent)
    values.push_back(std::ldexp(1 + fraction(), exponent));
  for (const double width : {1.0, 6.0, 30.0, 110.0, 760.0}) {
    for (int i = 0; i < 1000; ++i) values.push_back(width * (i + fraction()) / 1000);
  }
  for (int i = 1; i < 200; ++i) values.push_back(i * std::asin(1.0));
  for (int i = 1; i < 53; ++i) values.push_back(1 - std::ldexp(1.0, -i));
  for (const double edge : {88.7, 88.73, 103.2, 709.7, 709.79, 744.4}) values.push_back(edge);
  return with_negatives(values);
}

class Routines : public LevelTest {
 protected:
  static const simd::Routines& routines() { return *GetParam().routines; }

  static void check_conversion(Elements source, DType from, DType to, std::int64_t stride = 1) {
    const std::int64_t count = source.size() / stride;
    Elements target(to, source.size());
    Mover(routines(), from, to).move({source.at(0), 0, stride}, {target.at(0), 0, stride}, {1, count});
    for (std::int64_t i = 0; i < count * stride; i += stride) {
      ASSERT_TRUE(same(target[i], convert(source[i], from, to)))
          << to_string(from) << " to " << to_string(to) << ", element " << i << ": " << source[i].real;
    }
  }

  static void check_pointwise(Op op, DType type, const std::vector<std::vector<double>>& values,
                              double ulps) {
    std::vector<lower::Instruction> program;
    std::vector<Elements> operands;
    std::vector<simd::Strip> strips;
    for (const std::vector<double>& operand : values) {
      program.push_back({.dtype = op == Op::where && program.empty() ? DType::i32 : type});
      strips.push_back({operands.emplace_back(program.back().dtype, operand).at(0), 0, 1});
    }
    const bool compares = op >= Op::less && op <= Op::not_equal;
    const lower::Instruction instruction = {op, compares ? DType::i32 : type, {0, 1, 2}};
    Elements results(instruction.dtype, operands[0].size());
    routines().pointwise(op, type)(strips.data(), {1, results.size()}, results.at(0), 0);
    for (std::int64_t i = 0; i < results.size(); ++i) {
      std::array<Element, 3> inputs;
      for (std::size_t j = 0; j < operands.size(); ++j) inputs[j] = operands[j][i];
      const Element want = lower::evaluate(instruction, program, inputs);
      // Of two zeros, either is the larger.
      if ((op == Op::maximum || op == Op::minimum) && is_floating(type) && want.real == 0 &&
          results[i].real == 0)
        continue;
      ASSERT_TRUE(close(results[i], want, type, ulps))
          << ir::info(op).name << " of " << to_string(type) << " " << testing::PrintToString(inputs[0].real)
          << ", " << inputs[1].real << " is " << testing::PrintToString(results[i].real) << ", off by "
          << results[i].real / want.real - 1;
    }
  }

  static void check_fold(Op op, DType type, const std::vector<double>& numbers, Extent extent, bool along);
};

TEST_P(Routines, EverySmallFloatWidensExactlyAndRoundsToNearestEven) {
  for (const DType type : {DType::f16, DType::bf16, DType::e4m3, DType::e5m2}) {
    const int count = 1 << bits_of(type);
    Elements all(type, count);
    Elements around(DType::f32, 4 * std::int64_t{count});
    for (int code = 0; code < count; ++code) {
      const auto bits = static_cast<std::uint16_t>(code);
      std::copy_n(reinterpret_cast<const std::byte*>(&bits), bytes_of(type), all.at(code));
      // The value, the point halfway to the next, and that point's neighbours.
      const float value = decode_float(bits, type);
      const float next = decode_float(bits + 1, type);
      const float half =
          value + (std::isfinite(next) ? next - value : value - decode_float(bits - 1, type)) / 2;
      const std::array near = {value, half, std::nextafter(half, 0.0F), std::nextafter(half, 2 * half)};
      std::copy(near.begin(), near.end(), reinterpret_cast<float*>(around.at(4 * std::int64_t{code})));
    }
    check_conversion(all, type, DType::f32);
    check_conversion(around, DType::f32, type);
  }
}

TEST_P(Routines, EveryPairOfTypesConvertsAsCastDoes) {
  for (auto from = DType::boolean; from <= DType::f64;
       from = static_cast<DType>(static_cast<int>(from) + 1)) {
    for (auto to = DType::boolean; to <= DType::f64; to = static_cast<DType>(static_cast<int>(to) + 1)) {
      for (const int stride : {1, 3}) check_conversion({from, special_values()}, from, to, stride);
    }
  }
}

TEST_P(Routines, FunctionsAreRightOverTheirWholeRange) {
  for (const DType type : {DType::f32, DType::f64}) {
    const std::vector<double> values = whole_range(type);
    for (const Op op : {Op::neg, Op::abs, Op::sqrt, Op::floor, Op::round})
      check_pointwise(op, type, {values}, 0);
    for (const Op op : {Op::rsqrt, Op::exp, Op::expm1, Op::log, Op::log1p, Op::tanh, Op::sigmoid, Op::erf,
                        Op::sin, Op::cos}) {
      check_pointwise(op, type, {values}, type == DType::f32 ? 3 : 16);
    }
    check_pointwise(Op::erfc, type, {values}, 16);
  }
}

TEST_P(Routines, ArithmeticIsExactOnEveryPairOfSpecialValues) {
  std::vector<double> left;
  std::vector<double> right;
  for (const double a : special_values()) {
    for (const double b : special_values()) {
      left.push_back(a);
      right.push_back(b);
    }
  }
  for (const DType type : kRegisterTypes) {
    for (const Op op : {Op::add, Op::sub, Op::mul, Op::maximum, Op::minimum, Op::less, Op::less_equal,
                        Op::equal, Op::not_equal}) {
      check_pointwise(op, type, {left, right}, 0);
    }
    for (const Op op : {Op::neg, Op::abs}) check_pointwise(op, type, {right}, 0);
    check_pointwise(Op::where, type, {right, left, right}, 0);
    if (!is_floating(type)) continue;
    check_pointwise(Op::div, type, {left, right}, 0);
    check_pointwise(Op::pow, type, {left, right}, 1);
  }
}

/// The rows are padded with NaN. Columns are folded in two goes, and positions run backwards.
void Routines::check_fold(Op op, DType type, const std::vector<double>& numbers, Extent extent, bool along) {
  const std::int64_t pitch = round_up(extent.columns, simd::kChunk);
  Elements values(type, numbers);
  std::vector<std::int64_t> positions(numbers.size());
  for (std::size_t i = 0; i < positions.size(); ++i) positions[i] = 1000 - static_cast<std::int64_t>(i);
  Elements folded(type, pitch);
  Elements exponentials(type, pitch);
  std::vector<std::int64_t> found(pitch);
  const simd::Summaries summaries = {folded.at(0), exponentials.at(0), found.data()};
  const simd::Folders folders = routines().folders(op, type);
  if (along) {
    folders.along({values.at(0), pitch, 1}, {positions.data(), pitch, 1}, extent, summaries);
  } else {
    folders.across({values.at(0), pitch, 1}, {positions.data(), pitch, 1}, {1, extent.columns}, summaries,
                   false);
    folders.across({values.at(pitch), pitch, 1}, {&positions[pitch], pitch, 1},
                   {extent.rows - 1, extent.columns}, summaries, true);
  }
  const lower::Reducer reducer(op, type);
  for (std::int64_t i = 0; i < (along ? extent.rows : extent.columns); ++i) {
    lower::Reducer::State want;
    for (std::int64_t j = 0; j < (along ? extent.columns : extent.rows); ++j) {
      const std::int64_t at = along ? i * pitch + j : j * pitch + i;
      want = reducer.combine(want, lower::Reducer::single(values[at], positions[at]));
    }
    const Element got = reducer.finish({want.count, folded[i], found[i], exponentials[i].real});
    ASSERT_TRUE(close(got, reducer.finish(want), type, op >= Op::logsumexp ? 8 : 0))
        << ir::info(op).name << " of " << to_string(type) << (along ? ", row " : ", column ") << i;
  }
}

TEST_P(Routines, FoldsKeepNanAndTiesAndLeaveOutPadding) {
  test::Random random(2);
  for (const std::int64_t columns : {1, 7, 16, 37, 70}) {
    const Extent extent = {5, columns};
    const std::int64_t pitch = round_up(columns, simd::kChunk);
    for (const double rare : {3.0, kInfinity, -kInfinity, kNotANumber}) {
      std::vector<double> numbers(extent.rows * pitch, kNotANumber);
      for (std::int64_t i = 0; i < std::ssize(numbers); ++i) {
        if (i % pitch < columns) numbers[i] = random.one_in(9) || i % pitch == 2 ? rare : 1 + random.below(6);
      }
      for (const DType type : kRegisterTypes) {
        for (const Op op : {Op::sum, Op::amax, Op::amin, Op::argmax, Op::argmin, Op::logsumexp, Op::sumexp}) {
          if (op >= Op::logsumexp && !is_floating(type)) continue;
          for (const bool along : {true, false}) check_fold(op, type, numbers, extent, along);
        }
      }
    }
  }
}

void check_multiplication(const simd::MicroKernel& kernel, simd::Multiply multiply, Extent extent,
                          std::int64_t k) {
  using simd::Vectorization;
  const std::int64_t padded_k = kernel.vectorization == Vectorization::outer ? round_up(k, kernel.k_step) : k;
  const std::int64_t width = kernel.vectorization == Vectorization::dot ? 1 : kernel.width;
  const std::int64_t pitch = round_up(extent.columns, width);
  const std::int64_t panel = width * round_up(padded_k, kernel.k_group);
  test::Random random(padded_k);
  const auto draw = [&](std::int64_t count) {
    std::vector<double> values(count);
    for (double& value : values)
      value = static_cast<double>(random.one_in(3) ? random.pick({-128, 127}) : random.between(-128, 127));
    return values;
  };
  const std::vector<double> left = draw(round_up(extent.rows, kernel.lines_in_step) * padded_k);
  const std::vector<double> right = draw(pitch / width * panel);
  Elements streamed(kernel.streamed_type, left);
  Elements resident(kernel.resident_type, right);
  if (kernel.recode_panels != nullptr)
    kernel.recode_panels(resident.at(0), resident.size() * bytes_of(kernel.resident_type));
  Elements sums(kernel.accumulator_type, std::vector<double>((extent.rows + 1) * pitch, 7));
  simd::Multiplication job = {{streamed.at(0), extent.rows, padded_k, 1},
                              {resident.at(0), extent.columns, panel, width * kernel.k_group},
                              padded_k,
                              sums.at(0),
                              pitch};
  // The list of prefetches runs out on the way.
  const std::array<simd::Run, 2> runs = {{{sums.at(0), sums.at(1)}, {}}};
  simd::Prefetches prefetches = {runs[0], runs.data(), 1, 1};
  if (kernel.begin != nullptr) kernel.begin();
  for (const bool accumulate : {false, true}) {
    job.accumulate = accumulate;
    multiply(job, prefetches);
  }
  if (kernel.end != nullptr) kernel.end();
  const auto sum_at = [&](std::int64_t at) {
    return convert(sums[at], kernel.accumulator_type, DType::f64).real;
  };
  for (std::int64_t i = 0; i < extent.rows * extent.columns; ++i) {
    const std::int64_t row = i / extent.columns;
    const std::int64_t column = i % extent.columns;
    const double* line = &right[column / width * panel + column % width * kernel.k_group];
    double want = 0;
    for (std::int64_t at = 0; at < padded_k; ++at)
      want += left[row * padded_k + at] * line[at / kernel.k_group * job.resident.step + at % kernel.k_group];
    ASSERT_EQ(sum_at(row * pitch + column), 2 * want)
        << extent.rows << "x" << extent.columns << "x" << padded_k;
  }
  EXPECT_EQ(sum_at(extent.rows * pitch), 7);
}

TEST_P(Routines, EveryMicroKernelOverwritesThenAccumulates) {
  for (const simd::MicroKernel& kernel : routines().micro_kernels) {
    for (const simd::Multiply multiply : {kernel.multiply, kernel.flush_guard.multiply}) {
      if (multiply == nullptr) continue;
      SCOPED_TRACE(std::string(kernel.name) + " of " + std::string(to_string(kernel.streamed_type)));
      for (const std::int64_t rows : {1, 2, 3, 4, 5, 6, 16, 17, 32}) {
        if (rows > kernel.lines) continue;
        for (const std::int64_t columns : {1, 3, 6, 9, 14, 17, 30, 40, 67}) {
          for (const std::int64_t padded_k : {1, 71})
            check_multiplication(kernel, multiply, {rows, columns}, padded_k);
        }
      }
    }
  }
}

TEST_P(Routines, AFlushGuardFindsTheLeastExponentAnywhere) {
  const auto least_exponent = routines().micro_kernels[0].flush_guard.least_exponent;
  if (least_exponent == nullptr) GTEST_SKIP() << "this level flushes nothing";
  constexpr std::int64_t kPitch = 200;
  for (const auto& [value, exponent] :
       {std::pair{-0x1p-133, 0}, {0x1.fcp-127, 0}, {0x1p-126, 1}, {-0.75, 126}}) {
    for (const std::int64_t place : {0, 31, 165, 200, 365}) {
      std::vector<double> values = with_negatives(std::vector<double>(kPitch, 0));
      values[1] = kNotANumber;
      values[place] = value;
      values[166] = 0x1p-130;
      EXPECT_EQ(least_exponent(Elements(DType::bf16, values).at(0), kPitch, {2, 166}), exponent) << place;
    }
  }
}

TEST_P(Routines, TransposingTouchesOnlyTheBlock) {
  constexpr std::int64_t kPitch = 41;
  std::vector<double> numbers(kPitch * kPitch);
  std::iota(numbers.begin(), numbers.end(), 1);
  for (const DType type : {DType::f32, DType::f64}) {
    Elements source(type, numbers);
    for (const std::int64_t rows : {1, 3, 5, 8, 16, 37}) {
      for (const std::int64_t columns : {2, 4, 15, 32, 39}) {
        Elements target(type, source.size());
        Mover(routines(), type, type)
            .move({source.at(0), kPitch}, {target.at(0), 1, kPitch}, {rows, columns});
        for (std::int64_t i = 0; i < target.size(); ++i) {
          const bool is_inside = i % kPitch < rows && i / kPitch < columns;
          ASSERT_EQ(target[i].real, is_inside ? numbers[i % kPitch * kPitch + i / kPitch] : 0)
              << rows << "x" << columns;
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Level, Routines, each_level(), testing::PrintToStringParamName());

}  // namespace
}  // namespace fusemm::cpu
