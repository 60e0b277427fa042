// Dropout. Its generator is counter-based and made of integer primitives, so every target computes it in an
// epilogue, and a backward pass draws the mask again as it repeats any other arithmetic.
#include "ir/dropout.hpp"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "ir/builder.hpp"
#include "ir/expression.hpp"
#include "ir/formulas.hpp"
#include "ir/types.hpp"

namespace fusemm {
namespace {

constexpr std::int64_t kWordValues = std::int64_t{1} << 32;

/// The language's shift extends the sign, which would lose the top bit.
Value xorshift(const Value& x, int count) {
  const std::int64_t low_bits = (std::int64_t{1} << (bits_of(x.dtype()) - count)) - 1;
  return x ^ ((x >> count) & low_bits);
}

/// The next dropout's 64-bit key. SplitMix64's finalizer makes the keys of consecutive seeds unrelated.
Value next_key(const Value& seed) {
  const std::uint64_t site = ++ir::inside(seed).trace->dropouts;
  Value key = seed + site * 0xd1342543de82ef95;
  key = xorshift(key, 30) * 0xbf58476d1ce4e5b9;
  key = xorshift(key, 27) * 0x94d049bb133111eb;
  return xorshift(key, 31);
}

/// A uniform int32 for each row-major position. The rounds are those of Wellons' triple32 hash. Half of the
/// key enters between them, so that two keys do not give shifts of one stream.
Value random_words(Value key, const Dims& shape) {
  const std::int64_t count = element_count(shape);
  const Value position = reshape(arange(count), shape);
  // Each further run of 2^32 positions has its own key. Smaller tensors need no 64-bit work for an element.
  if (count > kWordValues) key = key + (position >> 32) * 0x9e3779b97f4a7c15;
  Value word = cast(position, DType::i32) + cast(key, DType::i32);
  word = xorshift(word, 17) * 0xed5ad4bb;
  word = (xorshift(word, 11) + cast(key >> 32, DType::i32)) * 0xac4c1b51;
  return xorshift(word, 15) * 0x31848bab;
}

/// The int32 below which a share `p` of them lie.
std::int64_t quantile(double p) {
  return std::min<std::int64_t>(std::llround(p * kWordValues), kWordValues - 1) - kWordValues / 2;
}

void check_seed(const Value& seed) {
  if (!ir::inside(seed).trace)
    throw InvalidArgument("dropout: a constant seed would give every call one mask: pass it as an argument");
  if (seed.dtype() != DType::i64 || element_count(seed.shape()) != 1) {
    throw InvalidArgument(text("dropout: the seed is {} {}, and must be an int64 tensor of one element",
                               to_string(seed.dtype()), to_string(seed.shape())));
  }
}

}  // namespace

void ir::check_dropout_rate(double p) {
  if (std::isnan(p) || p < 0 || p > 1)
    throw InvalidArgument(text("dropout: p is {}, and must be from 0 to 1", p));
}

Value dropout(const Value& x, double p, const Value& seed) {
  ir::check_dropout_rate(p);
  check_seed(seed);
  // Even one that draws nothing is counted, so that its p does not change the masks of the others.
  const Value key = next_key(reshape(seed, {}));
  if (p == 0) return x;
  const DType dtype = ir::settled(x).dtype();
  ir::require_floating("dropout", x);
  // Dropping is a multiplication, as in PyTorch, so NaN passes through.
  const Value zero = ir::promote(0.0, dtype);
  if (p == 1) return x * zero;
  return x * where(random_words(key, x.shape()) < quantile(p), zero, ir::promote(1 / (1 - p), dtype));
}

}  // namespace fusemm
