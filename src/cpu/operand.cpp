#include "cpu/operand.hpp"

#include <cstring>

#include "core/integers.hpp"

namespace fusemm::cpu {

PanelReader::PanelReader(const simd::Routines& routines, const lower::Operand& operand, int panel)
    : access_(&operand.panels[panel]),
      mover_(routines, access_->dtype, access_->dtype == DType::f64 ? DType::f64 : DType::f32) {
  if (operand.decoding) coded_.emplace(routines, operand, panel);
}

simd::Lines PanelReader::view(const Call& call, const Block& block) const {
  const lower::IndexMap& map = access_->map;
  const std::int64_t pitch = map.row.empty() ? 0 : map.row.front().stride;
  const std::int64_t step = inner_stride(map.column);
  const std::int64_t offset = map.offset + offset_at(map.batch, block.batch) +
                              offset_at(map.row, block.rows.first) + block.columns.first * step;
  return {call.address(*access_) + offset * mover_.from_bytes(), block.rows.count, pitch, step};
}

void PanelReader::decode(const Call& call, const Block& block, Target to) const {
  if (coded_) return coded_->decode(call, block, to);
  mover_.gather(call, *access_, block, to);
}

simd::Lines PanelReader::pack_lines(const Call& call, const Block& block, std::byte* to,
                                    std::int64_t pitch) const {
  decode(call, block, {to, pitch});
  return {to, block.rows.count, pitch, 1};
}

simd::Lines PanelReader::pack_panels(const Call& call, const Block& block, std::byte* to,
                                     std::int64_t width) const {
  const std::int64_t bytes = mover_.to_bytes();
  const std::int64_t k_size = block.columns.count;
  const std::int64_t ragged = block.rows.count % width;
  const bool is_side_by_side = inner_stride(access_->map.row) == 1;
  // Codes decode in whole runs, which are wider than a panel.
  if ((is_side_by_side && k_size <= kShortK) || (coded_ && coded_->decoding().is_transposed)) {
    const std::int64_t step = round_up(block.rows.count, width);
    if (ragged != 0) std::memset(to, 0, step * k_size * bytes);
    decode(call, block, {to, 1, step});
    return {to, block.rows.count, width, step};
  }
  if (ragged != 0) std::memset(to + (block.rows.count - ragged) * k_size * bytes, 0, width * k_size * bytes);
  // Where lines lie side by side already, a few K at a time reads memory in order.
  const std::int64_t slice = is_side_by_side ? kShortK : k_size;
  for (std::int64_t k = 0; k < k_size; k += slice) {
    for (std::int64_t line = 0; line < block.rows.count; line += width) {
      decode(call, {block.batch, block.rows.part(line, width), block.columns.part(k, slice)},
             {to + (line * k_size + k * width) * bytes, 1, width});
    }
  }
  return {to, block.rows.count, width * k_size, width};
}

simd::Lines PanelReader::pack_groups(const Call& call, const Block& block, std::byte* to,
                                     std::int64_t width) const {
  using simd::kGroupBytes;
  constexpr std::int64_t kMostLines = 16;
  constexpr std::int64_t kSliceBytes = 512;
  const std::int64_t group = kGroupBytes / mover_.to_bytes();
  const std::int64_t slice = kSliceBytes / mover_.to_bytes();
  std::byte* next = to;
  for (std::int64_t first = 0; first < block.rows.count; first += width) {
    alignas(simd::kCacheLine) std::byte lines[kMostLines][kSliceBytes] = {};
    for (std::int64_t k = 0; k < block.columns.count; k += slice) {
      const Block part = {block.batch, block.rows.part(first, width), block.columns.part(k, slice)};
      decode(call, part, {&lines[0][0], slice});
      for (std::int64_t at = 0; at < part.columns.count * mover_.to_bytes(); at += kGroupBytes) {
        for (std::int64_t line = 0; line < width; ++line, next += kGroupBytes) {
          std::memcpy(next, &lines[line][at], kGroupBytes);
        }
      }
    }
  }
  return {to, block.rows.count, width * round_up(block.columns.count, group), width * group};
}

void PanelReader::prefetch(const Call& call, const Block& block, PrefetchQueue& queue) const {
  if (access_->lookup) return;
  queue.add(call.address(*access_), access_->map, coded_ ? coded_->bytes_of(block) : block,
            mover_.from_bytes());
}

}  // namespace fusemm::cpu
