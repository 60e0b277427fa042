#include "lower/coded_operand.hpp"

#include <algorithm>
#include <utility>

#include "core/dtype.hpp"
#include "lower/digits.hpp"

namespace fusemm::lower {

bool takes_whole_rows(const QuantizedForm& form, const IndexMap& codes) {
  const auto is_row = [&](std::int64_t offset) { return offset % form.padded_k() == 0; };
  return codes.column == normalized({{form.k(), 1}}) && is_row(codes.offset) &&
         std::ranges::all_of(joined(codes.batch, codes.row), is_row, &Digit::stride);
}

Operand coded_operand(Buffer buffer, DType dtype, const QuantizedForm& form, IndexMap codes,
                      bool keeps_row_scales) {
  const bool is_transposed = !takes_whole_rows(form, codes);
  if (is_transposed) std::swap(codes.row, codes.column);
  if (!takes_whole_rows(form, codes)) throw BrokenRows{};

  // The same rows in a part of the buffer that starts at `byte`, and whose rows are `pitch` elements apart.
  const auto part = [&](DType type, std::int64_t byte, std::int64_t pitch, const Digits& columns) {
    IndexMap map = with_pitch(codes, form.padded_k(), pitch);
    map.offset += byte / bytes_of(type);
    map.column = normalized(columns);
    return std::vector<Access>{{buffer, type, map}};
  };
  const auto table = [&](std::int64_t byte) {
    const std::int64_t word = form.groups_per_word();
    return part(form.table_dtype(), byte, word, {{form.table_lines(), form.padded_rows() * word}, {word, 1}});
  };
  Decoding decoding{.type = form.type,
                    .dtype = dtype,
                    .group = form.group(),
                    .block_rows = form.block_rows(),
                    .is_transposed = is_transposed};
  if (keeps_row_scales || !leaves_scales_to_program(form, is_transposed))
    decoding.scales = table(form.scales_at());
  if (form.has_zero_points) decoding.zero_points = table(form.zero_points_at());
  return {part(DType::u8, 0, form.row_bytes(), {{form.row_bytes(), 1}}), decoding};
}

}  // namespace fusemm::lower
