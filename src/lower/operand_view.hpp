// An operand in memory, before a piece has said which of its rows it takes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "core/quantized_form.hpp"
#include "lower/domain.hpp"
#include "lower/product.hpp"

namespace fusemm::lower {

/// A Lookup whose index has no map yet.
struct LookupView {
  Lookup lookup;
  View start;  ///< These two are as an OperandView's, but in the index.
  Digits k;
  friend bool operator==(const LookupView& a, const LookupView& b) {
    return a.lookup == b.lookup && a.k == b.k;
  }
};

/// Rows of fp8 codes, without gaps, that earlier steps make.
struct ComputedCodes {
  CodeType type = CodeType::e4m3;
  std::int64_t group = 1;
  std::optional<Buffer> scales;  ///< f32 [groups][pitch]. Nothing, if the program applies them.
  std::int64_t pitch = 0;
};

/// An operand of a product, or with no K the source of an indexing node, in memory.
struct OperandView {
  Buffer buffer;
  DType dtype = DType::f32;
  View start;  ///< From a position in the product to the first element along K.
  Digits k;
  const QuantizedForm* form = nullptr;  ///< If it is coded. Its offsets then count codes.
  std::optional<LookupView> lookup;
  Digits groups;            ///< From one group of rows to the next.
  bool is_grouped = false;  ///< No program can then apply its scales, since only the product knows the group.
  std::optional<ComputedCodes> computed;
};

struct SegmentView {
  std::array<OperandView, 2> operands;
  Scale scale;
  std::optional<Groups> groups;
};

/// The operand whose first elements along K lie at `starts`, and those of its index at `index_starts`.
Operand make_operand(const OperandView& view, IndexMap starts, IndexMap index_starts = {});

}  // namespace fusemm::lower
