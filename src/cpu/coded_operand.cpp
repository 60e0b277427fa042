#include "cpu/coded_operand.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "core/dtype.hpp"
#include "core/quantized_form.hpp"
#include "lower/digits.hpp"

namespace fusemm::cpu {
namespace {

using simd::kWordBytes;

/// The codes that share an entry of the routines' tables. It is a power of two that divides the group.
std::int64_t granule_of(const lower::Decoding& decoding) {
  constexpr std::int64_t kLargest = 1 << 20;
  const std::int64_t granule = decoding.scales.empty() ? kLargest : decoding.group & -decoding.group;
  return granule < simd::kLeastGranule ? 1 : std::min(granule, kLargest);
}

void widen_exponents(const std::byte* from, std::int64_t count, float* to) {
  // With this bit, an exponent of 0 gives 2^-127 and one of 255 gives NaN, as ue8m0 has them.
  constexpr std::uint32_t kHighestFractionBit = 1 << 22;
#pragma omp simd
  for (std::int64_t at = 0; at < count; ++at) {
    const auto exponent = static_cast<std::uint32_t>(from[at]);
    to[at] =
        std::bit_cast<float>(exponent << 23 | (exponent == 0 || exponent == 255 ? kHighestFractionBit : 0));
  }
}

const std::byte* row_address(const Call& call, const lower::Access& access, const Block& block) {
  return call.address(access) +
         row_offset(access.map, block.batch, block.rows.first) * fusemm::bytes_of(access.dtype);
}

}  // namespace

simd::CodedKernels coded_kernels(const simd::Routines& routines, const lower::Decoding& decoding) {
  return routines.coded_kernels(decoding.type, granule_of(decoding), !decoding.zero_points.empty());
}

CodedOperand::CodedOperand(const simd::Routines& routines, const lower::Operand& operand, int panel,
                           DType type)
    : panel_(panel),
      codes_(&operand.panels[panel]),
      decoding_(&operand.decoding.value()),
      granule_(granule_of(*decoding_)),
      decode_((type == DType::bf16 ? routines.bf16_decoder : routines.f32_decoder)(
          decoding_->type, granule_, !decoding_->zero_points.empty())),
      copy_values_(routines, type, type),
      copy_words_(routines, DType::f32, DType::f32),
      table_dtype_(decoding_->scales.empty() ? DType::f32 : decoding_->scales[panel].dtype),
      groups_per_word_(kWordBytes / fusemm::bytes_of(table_dtype_)) {
  widen_ = Mover(routines, table_dtype_, DType::f32);
  if (decoding_->scales.empty()) return;
  const lower::Digits& groups = decoding_->scales[panel].map.column;
  table_lines_ = lower::extent_of(groups) / groups_per_word_;
  line_step_ = table_lines_ > 1 ? offset_at(groups, groups_per_word_) / groups_per_word_ : 0;
}

simd::CodeRows CodedOperand::rows(const Call& call, const Block& block, RowTables& tables) const {
  static constexpr std::array<float, simd::kTableSlack> kUnscaled = {1};
  const Range k = block.columns;
  simd::CodeRows found{.codes = row_address(call, *codes_, block) + k.first / 8 * bits_of(decoding_->type),
                       .count = run_at(codes_->map.row, block.rows.first, block.rows.count),
                       .pitch = inner_stride(codes_->map.row),
                       .k = k.count,
                       .scales = kUnscaled.data(),
                       .shift = std::countr_zero<std::uint64_t>(granule_)};
  if (decoding_->scales.empty()) return found;

  const std::int64_t line = decoding_->group * groups_per_word_;
  const std::int64_t first_line = quotient(k.first, line);
  const Range lines{first_line, quotient(k.end() - 1, line) + 1 - first_line};
  const std::int64_t stored_pitch = lines.count * groups_per_word_;
  const bool repeats = granule_ != decoding_->group;
  found.lead = repeats ? k.first & (granule_ - 1) : k.first - first_line * line;
  found.table_pitch = repeats ? ((found.lead + k.count - 1) >> found.shift) + 1 : stored_pitch;
  found.count =
      std::min(found.count, quotient(RowTables::kEntries, std::max(found.table_pitch, stored_pitch)));
  const auto read = [&](const lower::Access& table, float* to) {
    alignas(kCacheLine) float groups[RowTables::kEntries];
    read_table(call, table, {block.batch, block.rows.part(0, found.count), lines}, repeats ? groups : to);
    if (repeats) repeat_entries(found, k.first - first_line * line, stored_pitch, groups, to);
    return to;
  };
  found.scales = read(decoding_->scales[panel_], tables.scales);
  if (!decoding_->zero_points.empty())
    found.zero_points = read(decoding_->zero_points[panel_], tables.zero_points);
  return found;
}

/// The block's columns are lines of the table. Those past its end, for a row's padding, give zeros.
void CodedOperand::read_table(const Call& call, const lower::Access& table, const Block& words,
                              float* to) const {
  alignas(kCacheLine) std::byte narrow[RowTables::kEntries * 2];
  std::byte* const gathered = table_dtype_ == DType::f32 ? reinterpret_cast<std::byte*>(to) : narrow;
  const Source from =
      Source{row_address(call, table, words), inner_stride(table.map.row) / groups_per_word_, line_step_}
          .from(0, words.columns.first, kWordBytes);
  const Extent present = {words.rows.count,
                          std::min(words.columns.count, table_lines_ - words.columns.first)};
  const std::int64_t count = words.rows.count * words.columns.count;
  if (present.columns < words.columns.count) std::fill_n(gathered, count * kWordBytes, std::byte{});
  // Prefetches the next rows' entries. The table has too many lines for the processor's own prefetcher.
  for (std::int64_t line = 0; line < present.columns; ++line)
    __builtin_prefetch(from.from(present.rows, line, kWordBytes).data + kCacheLine, 0, 2);
  copy_words_.move(from, {gathered, words.columns.count}, present);
  if (table_dtype_ == DType::u8) return widen_exponents(gathered, count * groups_per_word_, to);
  if (gathered == narrow)
    widen_.move({gathered}, {reinterpret_cast<std::byte*>(to)}, {1, count * groups_per_word_});
}

/// From an entry for each group, to one for each granule. The rows start at code `first` of the groups.
void CodedOperand::repeat_entries(const simd::CodeRows& rows, std::int64_t first, std::int64_t pitch,
                                  const float* groups, float* to) const {
  const std::int64_t in_group = decoding_->group >> rows.shift;
  const std::int64_t skipped = first >> rows.shift;
  const std::int64_t first_group = skipped / in_group;
  for (std::int64_t row = 0; row < rows.count; ++row, groups += pitch, to += rows.table_pitch) {
    for (std::int64_t group = first_group, done = 0; done < rows.table_pitch; ++group) {
      const std::int64_t end = std::min((group + 1) * in_group - skipped, rows.table_pitch);
      const float entry = groups[group];
#pragma omp simd
      for (std::int64_t at = done; at < end; ++at) to[at] = entry;
      done = end;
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
  constexpr std::int64_t kBufferK = 2 * kCodeRun;
  alignas(kCacheLine) std::byte buffer[kBufferRows * kBufferK * sizeof(float)];
  RowTables tables;
  const std::int64_t bytes = copy_values_.to_bytes();
  const std::int64_t longest = RowTables::kEntries / 2 * std::min(granule_, kCodeRun);
  for (std::int64_t k = block.columns.first; k < block.columns.end();) {
    const std::int64_t skipped = k % kCodeRun;
    const std::int64_t left = block.columns.end() - k;
    const bool is_direct = to.stride == 1 && skipped == 0 && left >= kCodeRun;
    const std::int64_t count =
        is_direct ? std::min(left - left % kCodeRun, longest) : std::min(kBufferK - skipped, left);
    const Range runs{k - skipped, round_up(skipped + count, kCodeRun)};
    for (std::int64_t row = 0; row < block.rows.count;) {
      const Range wanted = block.rows.part(row, is_direct ? block.rows.count : kBufferRows);
      const simd::CodeRows some = rows(call, {block.batch, wanted, runs}, tables);
      const Target target = to.from(row, k - block.columns.first, bytes);
      if (is_direct) {
        decode_(some, target.data, to.pitch);
      } else {
        decode_(some, buffer, kBufferK);
        copy_values_.move({buffer + skipped * bytes, kBufferK}, target, {some.count, count});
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
