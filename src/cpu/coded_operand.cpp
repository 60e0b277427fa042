#include "cpu/coded_operand.hpp"

#include "core/quantized_form.hpp"

namespace fusemm::cpu {

CodedOperand::CodedOperand(const simd::Routines& routines, const lower::Operand& operand, int panel)
    : panel_(panel),
      codes_(&operand.panels[panel]),
      decoding_(&operand.decoding.value()),
      routines_(routines.codes(decoding_->type, decoding_->group, !decoding_->zero_points.empty())),
      copy_(routines, DType::f32, DType::f32) {}

simd::CodeRows CodedOperand::rows(const Call& call, std::int64_t batch, Range range) const {
  const auto start_of = [&](const lower::IndexMap& map) {
    return map.offset + offset_at(map.batch, batch) + offset_at(map.row, range.first);
  };
  const std::byte* const buffer = call.address(*codes_);
  simd::CodeRows found{.codes = buffer + start_of(codes_->map),
                       .count = run_at(codes_->map.row, range.first, range.count),
                       .pitch = inner_stride(codes_->map.row),
                       .group = decoding_->group};
  if (decoding_->scales.empty()) return found;
  const lower::IndexMap& table = decoding_->scales[panel_].map;
  const auto* const floats = reinterpret_cast<const float*>(buffer);
  found.groups = table.column.empty() ? 1 : table.column[0].extent;
  found.scales = floats + start_of(table);
  if (!decoding_->zero_points.empty())
    found.zero_points = floats + start_of(decoding_->zero_points[panel_].map);
  found.table_pitch = inner_stride(table.row);
  found.table_step = inner_stride(table.column);
  return found;
}

void CodedOperand::decode(const Call& call, const Block& block, Target to) const {
  constexpr std::int64_t kBufferRows = 16;
  alignas(kCacheLine) float buffer[kBufferRows * kCodeRun];
  for (std::int64_t row = 0; row < block.rows.count;) {
    const simd::CodeRows some = rows(call, block.batch, block.rows.part(row, kBufferRows));
    for (std::int64_t k = block.columns.first; k < block.columns.end();) {
      const Target target = to.from(row, k - block.columns.first, sizeof(float));
      const std::int64_t skipped = k % kCodeRun;
      const std::int64_t left = block.columns.end() - k;
      if (to.stride == 1 && skipped == 0 && left >= kCodeRun) {
        routines_.decode(some, k, left - left % kCodeRun, reinterpret_cast<float*>(target.data), to.pitch);
        k += left - left % kCodeRun;
      } else {
        const std::int64_t count = std::min(kCodeRun - skipped, left);
        routines_.decode(some, k - skipped, kCodeRun, buffer, kCodeRun);
        copy_.move({reinterpret_cast<const std::byte*>(buffer + skipped), kCodeRun}, target,
                   {some.count, count});
        k += count;
      }
    }
    row += some.count;
  }
}

Block CodedOperand::bytes_of(const Block& block) const {
  const std::int64_t run_bytes = kCodeRun / 8 * bits_of(decoding_->type);
  const std::int64_t first = block.columns.first / kCodeRun;
  const std::int64_t runs = block.columns.count > 0 ? ceil_div(block.columns.end(), kCodeRun) - first : 0;
  return {block.batch, block.rows, {first * run_bytes, runs * run_bytes}};
}

}  // namespace fusemm::cpu
