// Conversions, reducers and digits, against values worked out from their definitions.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>

#include "core/convert.hpp"
#include "lower/digits.hpp"
#include "lower/interpret.hpp"

namespace fusemm::lower {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();

TEST(Convert, KnownCodesDecode) {
  EXPECT_EQ(decode_float(0x3c00, DType::f16), 1);
  EXPECT_EQ(decode_float(0x0001, DType::f16), 0x1p-24);
  EXPECT_EQ(decode_float(0xfc00, DType::f16), -kInf);
  EXPECT_EQ(decode_float(0x7e, DType::e4m3), 448);
  EXPECT_EQ(decode_float(0x01, DType::e4m3), 0x1p-9);
  EXPECT_TRUE(std::isnan(decode_float(0x7f, DType::e4m3)));
  EXPECT_EQ(decode_float(0x7b, DType::e5m2), 57344);
  EXPECT_EQ(decode_float(0x7c, DType::e5m2), kInf);
  for (std::uint32_t code = 0; code <= 0x7f80; ++code) {
    ASSERT_EQ(decode_float(code, DType::bf16), std::bit_cast<float>(code << 16));
  }
}

TEST(Convert, EveryGapRoundsToTheNearestAndTiesToEven) {
  for (const DType dtype : {DType::e4m3, DType::e5m2, DType::f16, DType::bf16}) {
    for (std::uint16_t code = 0; std::isfinite(decode_float(code + 1, dtype)); ++code) {
      const double low = decode_float(code, dtype);
      const double middle = (low + decode_float(code + 1, dtype)) / 2;
      ASSERT_EQ(encode_float(low, dtype), code);
      ASSERT_EQ(encode_float(std::nextafter(middle, 0), dtype), code);
      ASSERT_EQ(encode_float(middle, dtype), code + code % 2);
      ASSERT_EQ(encode_float(std::nextafter(middle, kInf), dtype), code + 1);
    }
    EXPECT_TRUE(std::isnan(decode_float(encode_float(kNotANumber, dtype), dtype)));
    EXPECT_TRUE(std::signbit(decode_float(encode_float(-0.0, dtype), dtype)));
  }
}

TEST(Convert, RealsSaturateOnlyInFp8AndIntegers) {
  const auto from_real = [](double value, DType to) { return convert({.real = value}, DType::f64, to); };
  EXPECT_EQ(from_real(65519, DType::f16).real, 65504);
  EXPECT_EQ(from_real(65520, DType::f16).real, kInf);
  EXPECT_EQ(from_real(-1e300, DType::bf16).real, -kInf);
  EXPECT_EQ(from_real(kInf, DType::e4m3).real, 448);
  EXPECT_EQ(from_real(-1e6, DType::e5m2).real, -57344);
  EXPECT_EQ(from_real(-2.9, DType::i8).integer, -2);
  EXPECT_EQ(from_real(-2.9, DType::u8).integer, 0);
  EXPECT_EQ(from_real(1e6, DType::i16).integer, 32767);
  EXPECT_EQ(from_real(kInf, DType::i64).integer, std::numeric_limits<std::int64_t>::max());
  EXPECT_EQ(from_real(kNotANumber, DType::i32).integer, 0);
  EXPECT_EQ(from_real(kNotANumber, DType::boolean).integer, 1);
}

TEST(Convert, IntegersWrap) {
  EXPECT_EQ(convert({.integer = -300}, DType::i32, DType::i8).integer, -44);
  EXPECT_EQ(convert({.integer = -100}, DType::i8, DType::u8).integer, 156);
  EXPECT_EQ(convert({.integer = 0x180000000}, DType::i64, DType::i32).integer, -0x80000000LL);
}

TEST(Convert, LongIntegersRoundOnce) {
  constexpr std::int64_t kJustPastATie = (std::int64_t{1} << 60) + (std::int64_t{1} << 36) + 1;
  EXPECT_EQ(convert({.integer = kJustPastATie}, DType::i64, DType::f32).real, 0x1p60 + 0x1p37);
  EXPECT_EQ(convert({.integer = -kJustPastATie}, DType::i64, DType::f32).real, -0x1p60 - 0x1p37);
}

/// Folds from the last to the first, as no order may matter.
Element fold(ir::Op op, const std::vector<double>& values) {
  const Reducer reducer(op, DType::f32);
  Reducer::State state;
  for (std::int64_t i = std::ssize(values) - 1; i >= 0; --i)
    state = reducer.combine(state, Reducer::single({.real = values[i]}, i));
  return reducer.finish(state);
}

TEST(Reducer, HandlesTiesInfinitiesAndNan) {
  EXPECT_EQ(fold(ir::Op::argmax, {1, 3, 3, 2}).integer, 1);
  EXPECT_EQ(fold(ir::Op::argmin, {-kInf, kNotANumber, kNotANumber}).integer, 1);
  EXPECT_TRUE(std::isnan(fold(ir::Op::amin, {1, kNotANumber, 0}).real));
  EXPECT_EQ(fold(ir::Op::logsumexp, {-kInf, -kInf}).real, -kInf);
  EXPECT_EQ(fold(ir::Op::logsumexp, {kInf, 1, kInf}).real, kInf);
  EXPECT_EQ(fold(ir::Op::sumexp, {1e30, -kInf, 1e30}).real, 2);
  EXPECT_TRUE(std::isnan(fold(ir::Op::sumexp, {-kInf, -kInf}).real));
  EXPECT_EQ(fold(ir::Op::mean, {1, 2, 6}).real, 3);
}

TEST(Digits, MergeAndSplit) {
  EXPECT_EQ(normalized({{2, 12}, {1, 99}, {3, 4}, {5, 0}, {2, 0}}), (Digits{{6, 4}, {10, 0}}));
  const auto split = split_digits({{6, 100}, {4, 1}}, 8);
  ASSERT_TRUE(split);
  EXPECT_EQ(split->outer, (Digits{{3, 200}}));
  EXPECT_EQ(split->inner, (Digits{{2, 100}, {4, 1}}));
  EXPECT_EQ(joined(split->outer, split->inner), (Digits{{6, 100}, {4, 1}}));
  EXPECT_FALSE(split_digits({{6, 100}, {4, 1}}, 6));
  EXPECT_FALSE(split_digits({{4, 1}}, 8));
}

}  // namespace
}  // namespace fusemm::lower
