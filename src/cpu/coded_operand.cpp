#include "cpu/coded_operand.hpp"

#include <bit>
#include <limits>

#include "core/dtype.hpp"
#include "core/quantized_form.hpp"
#include "lower/digits.hpp"

namespace fusemm::cpu {

CodedOperand::CodedOperand(const simd::Routines& routines, const lower::Operand& operand, int panel)
    : panel_(panel),
      codes_(&operand.panels[panel]),
      decoding_(&operand.decoding.value()),
      routines_(routines.codes(decoding_->type, decoding_->group, !decoding_->zero_points.empty())),
      copy_(routines, DType::f32, DType::f32),
      table_dtype_(decoding_->scales.empty() ? DType::f32 : decoding_->scales[panel].dtype),
      widen_(routines, table_dtype_, DType::f32) {}

std::int64_t CodedOperand::longest_k() const {
  return table_dtype_ == DType::f32 ? std::numeric_limits<std::int64_t>::max() / 2
                                    : WideTables::kEntries / 2 * decoding_->group;
}

simd::CodeRows CodedOperand::rows(const Call& call, const Block& block, WideTables& wide) const {
  const Range range = block.rows;
  const auto start_of = [&](const lower::IndexMap& map) {
    return map.offset + offset_at(map.batch, block.batch) + offset_at(map.row, range.first);
  };
  const auto address_of = [&](const lower::Access& access) {
    return call.address(access) + start_of(access.map) * fusemm::bytes_of(access.dtype);
  };
  simd::CodeRows found{.codes = address_of(*codes_),
                       .count = run_at(codes_->map.row, range.first, range.count),
                       .pitch = inner_stride(codes_->map.row),
                       .group = decoding_->group};
  if (decoding_->scales.empty()) return found;
  const lower::IndexMap& table = decoding_->scales[panel_].map;
  const std::byte* const scales = address_of(decoding_->scales[panel_]);
  const std::byte* const zero_points =
      decoding_->zero_points.empty() ? nullptr : address_of(decoding_->zero_points[panel_]);
  found.groups = lower::extent_of(table.column);
  found.table_pitch = inner_stride(table.row);
  if (table_dtype_ == DType::f32) {
    found.scales = reinterpret_cast<const float*>(scales);
    found.zero_points = reinterpret_cast<const float*>(zero_points);
    found.table_step = inner_stride(table.column);
    return found;
  }

  const std::int64_t bytes = fusemm::bytes_of(table_dtype_);
  const std::int64_t word = sizeof(float) / bytes;
  const auto line_of = [&](std::int64_t k) { return std::min(k / found.group, found.groups - 1) / word; };
  found.line_shift = std::countr_zero<std::uint64_t>(word);
  found.first_line = line_of(block.columns.first);
  const std::int64_t lines = line_of(block.columns.end() - 1) - found.first_line + 1;
  const std::int64_t room = WideTables::kEntries / lines - word;
  found.count = std::min(found.count, found.table_pitch > 0 ? room / found.table_pitch + 1 : 1);
  found.table_step = (found.count - 1) * found.table_pitch + word;
  const std::int64_t line_step = offset_at(table.column, word % found.groups);
  const auto widened = [&](const std::byte* from, float* to) {
    widen(from + found.first_line * line_step * bytes, line_step, {lines, found.table_step}, to);
    return to;
  };
  found.scales = widened(scales, wide.scales);
  if (zero_points != nullptr) found.zero_points = widened(zero_points, wide.zero_points);
  return found;
}

void CodedOperand::widen(const std::byte* from, std::int64_t line_step, Extent extent, float* to) const {
  // The next rows will need what follows in each line, and lines are too many for the processor to follow.
  const std::int64_t line_bytes = extent.columns * widen_.from_bytes();
  for (std::int64_t line = 0; line < extent.rows; ++line)
    __builtin_prefetch(from + line * line_step * widen_.from_bytes() + line_bytes + kCacheLine, 0, 2);
  if (table_dtype_ != DType::u8)
    return widen_.move({from, line_step}, {reinterpret_cast<std::byte*>(to), extent.columns}, extent);
  // Alone it is 2^-127, and with the largest exponent NaN.
  constexpr std::uint32_t kHighestFractionBit = 1 << 22;
  for (std::int64_t line = 0; line < extent.rows; ++line, from += line_step, to += extent.columns) {
#pragma omp simd
    for (std::int64_t at = 0; at < extent.columns; ++at) {
      const auto exponent = static_cast<std::uint32_t>(from[at]);
      to[at] =
          std::bit_cast<float>(exponent << 23 | (exponent == 0 || exponent == 255 ? kHighestFractionBit : 0));
    }
  }
}

void CodedOperand::decode(const Call& call, const Block& block, Target to) const {
  if (decoding_->is_transposed)
    return decode_rows(call, {block.batch, block.columns, block.rows}, to.transposed());
  decode_rows(call, block, to);
}

void CodedOperand::decode_rows(const Call& call, const Block& block, Target to) const {
  constexpr std::int64_t kBufferRows = 16;
  alignas(kCacheLine) float buffer[kBufferRows * kCodeRun];
  WideTables wide;
  const std::int64_t longest = longest_k() / kCodeRun * kCodeRun;
  for (std::int64_t k = block.columns.first; k < block.columns.end();) {
    const std::int64_t skipped = k % kCodeRun;
    const std::int64_t left = block.columns.end() - k;
    const bool is_direct = to.stride == 1 && skipped == 0 && left >= kCodeRun;
    const std::int64_t count =
        is_direct ? std::min(left - left % kCodeRun, longest) : std::min(kCodeRun - skipped, left);
    const Range runs{k - skipped, is_direct ? count : kCodeRun};
    for (std::int64_t row = 0; row < block.rows.count;) {
      const simd::CodeRows some = rows(call, {block.batch, block.rows.part(row, kBufferRows), runs}, wide);
      const Target target = to.from(row, k - block.columns.first, sizeof(float));
      if (is_direct) {
        routines_.decode(some, k, count, reinterpret_cast<float*>(target.data), to.pitch);
      } else {
        routines_.decode(some, runs.first, kCodeRun, buffer, kCodeRun);
        copy_.move({reinterpret_cast<const std::byte*>(buffer + skipped), kCodeRun}, target,
                   {some.count, count});
      }
      row += some.count;
    }
    k += count;
  }
}

Block CodedOperand::bytes_of(Block block) const {
  if (decoding_->is_transposed) std::swap(block.rows, block.columns);
  const std::int64_t run_bytes = kCodeRun / 8 * bits_of(decoding_->type);
  const std::int64_t first = block.columns.first / kCodeRun;
  const std::int64_t runs = block.columns.count > 0 ? ceil_div(block.columns.end(), kCodeRun) - first : 0;
  return {block.batch, block.rows, {first * run_bytes, runs * run_bytes}};
}

}  // namespace fusemm::cpu
