#include "quantization/checkpoints/packing.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "core/interrupt.hpp"

namespace fusemm::quantization {
namespace {

constexpr std::int64_t kWordBytes = 4;

/// The field that starts `shift` bits into one byte, and may end in another.
std::uint8_t field_between(std::uint8_t low, std::uint8_t high, std::int64_t shift, int bits) {
  return (low | high << 8) >> shift & ((1 << bits) - 1);
}

void unpack_along(const std::uint8_t* row, int bits, std::span<std::uint8_t> fields) {
  for (std::int64_t column = 0; column < std::ssize(fields); ++column) {
    const std::int64_t bit = column * bits;
    fields[column] = field_between(row[bit / 8], row[(bit + bits - 1) / 8], bit % 8, bits);
  }
}

void unpack_down(const std::uint8_t* matrix, const WordPacking& packing, std::int64_t row,
                 std::span<std::uint8_t> fields) {
  const std::int64_t place = packing.is_interleaved ? row / 8 * 8 + row % 2 * 4 + row % 8 / 2 : row;
  const std::int64_t bit = place * packing.bits;
  const auto first_column = [&](std::int64_t byte) {
    return matrix + byte / kWordBytes * kWordBytes * std::ssize(fields) + byte % kWordBytes;
  };
  const std::uint8_t* const low = first_column(bit / 8);
  const std::uint8_t* const high = first_column((bit + packing.bits - 1) / 8);
  for (std::int64_t column = 0; column < std::ssize(fields); ++column) {
    fields[column] =
        field_between(low[column * kWordBytes], high[column * kWordBytes], bit % 8, packing.bits);
  }
}

void pack_row(std::span<const std::uint8_t> fields, Repacking to, std::uint8_t* row) {
  for (std::int64_t column = 0; column < std::ssize(fields); ++column) {
    const int field = fields[to.columns.empty() ? column : to.columns[column]] + to.addend;
    row[column * to.bits / 8] |= (field & ((1 << to.bits) - 1)) << column * to.bits % 8;
  }
}

/// In tiles, so that both sides use all of each cache line.
void transpose_matrix(const char* from, char* to, std::int64_t rows, std::int64_t columns,
                      std::int64_t bytes) {
  constexpr std::int64_t kBand = 16;
  for (std::int64_t top = 0; top < rows; top += kBand) {
    for (std::int64_t column = 0; column < columns; ++column) {
      for (std::int64_t row = top; row < std::min(top + kBand, rows); ++row) {
        std::memcpy(to + (column * rows + row) * bytes, from + (row * columns + column) * bytes, bytes);
      }
    }
  }
}

}  // namespace

Dims WordPacking::packed(Dims shape) const {
  std::int64_t& length = shape[shape.size() - (runs_down ? 2 : 1)];
  length = ceil_div(length * bits, 8 * kWordBytes);
  return shape;
}

io::Array repack(io::Array packed, const WordPacking& from, const Dims& shape, const Repacking& to) {
  const int last = shape.size() - 1;
  if (!from.runs_down && from.bits == to.bits && to.columns.empty() && to.addend == -(1 << (to.bits - 1))) {
    // Taking half the range from a field flips its highest bit.
    const int highest_bits = 255 / ((1 << to.bits) - 1) << (to.bits - 1);
    for (char& byte : packed.bytes) byte = static_cast<char>(byte ^ highest_bits);
    return packed;
  }
  Dims in_bytes = shape;
  in_bytes[last] = ceil_div(shape[last] * to.bits, 8);
  io::Array result(DType::u8, in_bytes);
  if (result.bytes.empty()) return result;

  const std::int64_t rows = shape[last - 1];
  const std::int64_t pitch = packed.shape[last] * bytes_of(packed.dtype);
  const auto* const source = reinterpret_cast<const std::uint8_t*>(packed.bytes.data());
  auto* const target = reinterpret_cast<std::uint8_t*>(result.bytes.data());
  std::vector<std::uint8_t> fields(shape[last]);
  for (std::int64_t row = 0; row < std::ssize(result.bytes) / in_bytes[last]; ++row) {
    stop_if_interrupted();
    if (from.runs_down) {
      unpack_down(source + row / rows * packed.shape[last - 1] * pitch, from, row % rows, fields);
    } else {
      unpack_along(source + row * pitch, from.bits, fields);
    }
    pack_row(fields, to, target + row * in_bytes[last]);
  }
  return result;
}

io::Array transposed_copy(const io::Array& array) {
  io::Array result(array.dtype, transposed_shape(array.shape));
  const std::int64_t rows = array.shape[array.shape.size() - 2];
  const std::int64_t columns = array.shape[array.shape.size() - 1];
  const std::int64_t bytes = bytes_of(array.dtype);
  for (std::int64_t start = 0; start < std::ssize(array.bytes); start += rows * columns * bytes) {
    transpose_matrix(&array.bytes[start], &result.bytes[start], rows, columns, bytes);
  }
  return result;
}

Dims transposed_shape(Dims shape) {
  std::swap(shape[shape.size() - 2], shape[shape.size() - 1]);
  return shape;
}

}  // namespace fusemm::quantization
