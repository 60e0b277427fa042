#include "cpu/operand.hpp"

#include <algorithm>
#include <cstring>

#include "core/integers.hpp"

namespace fusemm::cpu {

using simd::kWordBytes;

PanelReader::PanelReader(const simd::Routines& routines, const lower::Operand& operand, int panel, DType type)
    : access_(&operand.panels[panel]),
      is_side_by_side_(has_transposed_codes(operand) || inner_stride(access_->map.row) == 1),
      mover_(routines, access_->dtype, type),
      in_word_(ceil_div(kWordBytes, mover_.to_bytes())),
      copy_words_(routines, DType::f32, DType::f32),
      interleave_(in_word_ == 2 ? routines.interleave2 : routines.interleave1) {
  if (operand.decoding) coded_.emplace(routines, operand, panel, type);
}

simd::Lines PanelReader::view(const Call& call, const Block& block) const {
  const lower::IndexMap& map = access_->map;
  const std::int64_t pitch = map.row.empty() ? 0 : map.row.front().stride;
  const std::int64_t step = inner_stride(map.column);
  const std::int64_t offset = row_offset(map, block.batch, block.rows.first) + block.columns.first * step;
  return {call.address(*access_) + offset * mover_.from_bytes(), block.rows.count, pitch, step};
}

void PanelReader::decode(const Call& call, const Block& block, Target to) const {
  if (coded_) return coded_->decode(call, block, to);
  mover_.gather(call, *access_, block, to);
}

void PanelReader::write_words(const Call& call, const Block& block, Target to) const {
  if (in_word_ == 1) return decode(call, block, to);
  is_side_by_side_ ? write_words_across(call, block, to) : write_words_along_k(call, block, to);
}

void PanelReader::write_words_along_k(const Call& call, const Block& block, Target to) const {
  constexpr Extent kWords = {16, 256};
  constexpr std::int64_t kPitch = kWords.columns + simd::kChunk;
  alignas(kCacheLine) std::byte words[kWords.rows * kPitch * kWordBytes];
  for (std::int64_t line = 0; line < block.rows.count; line += kWords.rows) {
    for (std::int64_t word = 0; word * in_word_ < block.columns.count; word += kWords.columns) {
      const Block part = {block.batch, block.rows.part(line, kWords.rows),
                          block.columns.part(word * in_word_, kWords.columns * in_word_)};
      const Extent extent = {part.rows.count, quotient(part.columns.count + in_word_ - 1, in_word_)};
      for (std::int64_t row = 0; row < extent.rows; ++row)
        std::memset(words + (row * kPitch + extent.columns - 1) * kWordBytes, 0, kWordBytes);
      decode(call, part, {words, kPitch * in_word_});
      copy_words_.move({words, kPitch}, to.from(line, word, kWordBytes), extent);
    }
  }
}

void PanelReader::write_words_across(const Call& call, const Block& block, Target to) const {
  constexpr Extent kWords = {kShortK, 128};  // Words along K, and lines.
  constexpr std::int64_t kPitch = kWords.columns;
  alignas(kCacheLine) std::byte elements[kWords.rows * kPitch * kWordBytes];
  alignas(kCacheLine) std::byte words[kWords.rows * kPitch * kWordBytes];
  const std::int64_t row_bytes = kPitch * mover_.to_bytes();
  for (std::int64_t word = 0; word * in_word_ < block.columns.count; word += kWords.rows) {
    for (std::int64_t line = 0; line < block.rows.count; line += kWords.columns) {
      const Block part = {block.batch, block.rows.part(line, kWords.columns),
                          block.columns.part(word * in_word_, kWords.rows * in_word_)};
      const Extent extent = {quotient(part.columns.count + in_word_ - 1, in_word_), part.rows.count};
      std::fill(elements + part.columns.count * row_bytes, elements + extent.rows * in_word_ * row_bytes,
                std::byte{});
      decode(call, part, {elements, 1, kPitch});
      const Target target = to.from(line, word, kWordBytes).transposed();
      if (target.stride == 1) {
        interleave_(elements, kPitch, target.data, target.pitch, extent);
      } else {
        interleave_(elements, kPitch, words, kPitch, extent);
        copy_words_.move({words, kPitch}, target, extent);
      }
    }
  }
}

simd::Lines PanelReader::pack_lines(const Call& call, const Block& block, std::int64_t k, std::byte* to,
                                    std::int64_t pitch) const {
  is_side_by_side_ ? write_words(call, block, {to, quotient(pitch, in_word_)})
                   : decode(call, block, {to, pitch});
  const std::int64_t bytes = mover_.to_bytes();
  for (std::int64_t line = 0; k > block.columns.count && line < block.rows.count; ++line)
    std::memset(to + (line * pitch + block.columns.count) * bytes, 0, (k - block.columns.count) * bytes);
  return {to, block.rows.count, pitch, 1};
}

simd::Lines PanelReader::pack_panels(const Call& call, const Block& block, std::int64_t k, std::byte* to,
                                     std::int64_t width) const {
  const std::int64_t bytes = mover_.to_bytes();
  const std::int64_t lines = round_up(block.rows.count, width);
  const std::int64_t written_k = round_up(block.columns.count, in_word_);
  const std::int64_t short_k = kShortK * in_word_;
  // Codes decode in whole runs, which are wider than a panel.
  if (is_side_by_side_ && (k <= short_k || coded_)) {
    if (lines > block.rows.count || k > written_k) std::memset(to, 0, lines * k * bytes);
    write_words(call, block, {to, 1, lines});
    return {to, block.rows.count, width * in_word_, lines * in_word_};
  }
  if (lines > block.rows.count) std::memset(to + (lines - width) * k * bytes, 0, width * k * bytes);
  for (std::int64_t line = 0; k > written_k && line < lines; line += width)
    std::memset(to + (line * k + written_k * width) * bytes, 0, (k - written_k) * width * bytes);
  // Where lines lie side by side already, a few K at a time reads memory in order.
  const std::int64_t slice = is_side_by_side_ ? short_k : k;
  for (std::int64_t done = 0; done < block.columns.count; done += slice) {
    for (std::int64_t line = 0; line < lines; line += width) {
      write_words(call, {block.batch, block.rows.part(line, width), block.columns.part(done, slice)},
                  {to + (line * k + done * width) * bytes, 1, width});
    }
  }
  return {to, block.rows.count, width * k, width * in_word_};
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
