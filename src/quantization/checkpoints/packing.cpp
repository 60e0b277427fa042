#include "quantization/checkpoints/packing.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "core/interrupt.hpp"

namespace fusemm::quantization {
namespace {

constexpr std::int64_t kWordBytes = 4;

void unpack_along(const std::uint8_t* row, int bits, std::span<std::uint8_t> fields) {
  for (std::size_t column = 0; column < fields.size(); ++column) {
    const std::size_t bit = column * bits;
    fields[column] = (row[bit / 8] | row[(bit + bits - 1) / 8] << 8) >> bit % 8;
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
  const int shift = static_cast<int>(bit % 8);
  for (std::size_t column = 0; column < fields.size(); ++column) {
    fields[column] = (low[column * kWordBytes] | high[column * kWordBytes] << 8) >> shift;
  }
}

void gather_columns(const std::uint8_t* fields, std::span<const std::int32_t> columns,
                    std::uint8_t* gathered) {
  for (const std::int32_t column : columns) *gathered++ = fields[column];
}

/// Each field is in the lowest `field_bits` of a byte, under whatever followed it in its word.
template <int kBits>
void pack_row(const std::uint8_t* fields, int field_bits, int addend, std::span<std::uint8_t> row) {
  const int mask = (1 << field_bits) - 1;
  for (std::uint8_t& byte : row) {
    int packed = 0;
    for (int shift = 0; shift < 8; shift += kBits)
      packed |= (((*fields++ & mask) + addend) & ((1 << kBits) - 1)) << shift;
    byte = packed;
  }
}

/// In bands, so that both sides use all of each cache line.
template <std::int64_t kBytes>
void transpose_matrix(const char* from, char* to, std::int64_t rows, std::int64_t columns) {
  constexpr std::int64_t kBand = 64 / kBytes;
  for (std::int64_t top = 0; top < rows; top += kBand) {
    for (std::int64_t column = 0; column < columns; ++column) {
      for (std::int64_t row = top; row < std::min(top + kBand, rows); ++row) {
        std::memcpy(to + (column * rows + row) * kBytes, from + (row * columns + column) * kBytes, kBytes);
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
  const auto pack = to.bits == 2 ? pack_row<2> : to.bits == 4 ? pack_row<4> : pack_row<8>;
  std::vector<std::uint8_t> unpacked(in_bytes[last] * 8 / to.bits);
  std::vector<std::uint8_t> gathered(unpacked.size());
  const std::span fields = std::span(unpacked).first(shape[last]);
  for (std::int64_t row = 0; row < std::ssize(result.bytes) / in_bytes[last]; ++row) {
    stop_if_interrupted();
    if (from.runs_down) {
      unpack_down(source + row / rows * packed.shape[last - 1] * pitch, from, row % rows, fields);
    } else {
      unpack_along(source + row * pitch, from.bits, fields);
    }
    gather_columns(fields.data(), to.columns, gathered.data());
    pack((to.columns.empty() ? unpacked : gathered).data(), from.bits, to.addend,
         std::span(target + row * in_bytes[last], in_bytes[last]));
  }
  return result;
}

io::Array transposed_copy(const io::Array& array) {
  io::Array result(array.dtype, transposed_shape(array.shape));
  const std::int64_t rows = array.shape[array.shape.size() - 2];
  const std::int64_t columns = array.shape[array.shape.size() - 1];
  const std::int64_t bytes = bytes_of(array.dtype);
  const auto transpose =
      std::array{transpose_matrix<1>, transpose_matrix<2>, transpose_matrix<4>, transpose_matrix<8>}.at(
          std::countr_zero<std::uint64_t>(bytes));
  for (std::int64_t start = 0; start < std::ssize(array.bytes); start += rows * columns * bytes) {
    transpose(&array.bytes[start], &result.bytes[start], rows, columns);
  }
  return result;
}

Dims transposed_shape(Dims shape) {
  std::swap(shape[shape.size() - 2], shape[shape.size() - 1]);
  return shape;
}

}  // namespace fusemm::quantization
