#include "gpu/loops/wgmma/instruction.hpp"

#include <vector>

#include "core/dtype.hpp"
#include "core/text.hpp"
#include "gpu/codegen/spelling.hpp"

namespace fusemm::gpu {
namespace {

std::string_view ptx_type(DType dtype) {
  return dtype == DType::f32 ? "tf32" : dtype == DType::i8 ? "s8" : element_type(dtype);
}

/// After the accumulate flag: the operands' signs for floating types, and their transposes for 16-bit ones.
std::string immediates(const Launch& launch, const SegmentPlan& segment) {
  if (launch.shape.code != tile::Code::none) return text(", 1, 1, {:d}", segment.right.loader().transposed);
  if (segment.left.dtype == DType::i8) return "";
  if (bytes_of(segment.left.dtype) != 2) return ", 1, 1";
  return text(", 1, 1, {:d}, {:d}", segment.left.loader().transposed, segment.right.loader().transposed);
}

}  // namespace

std::string wgmma_wrapper(const Launch& launch, const SegmentPlan& segment) {
  const int width = launch.shape.piece_columns() * launch.shape.map.columns.lanes;
  const int count = width / 2;
  const bool is_integer = launch.work->accumulator == DType::i32;
  std::vector<std::string> places;
  std::vector<std::string> accumulators;
  for (int index = 0; index < count; ++index) {
    places.push_back(text("%{}", index));
    accumulators.push_back(text("{}\"+{}\"({}[{}])", index % 4 == 0 ? "\n        " : " ",
                                is_integer ? 'r' : 'f', index / 2 % 2 == 0 ? "upper" : "lower",
                                index / 4 * 2 + index % 2));
  }
  // The left operand is a descriptor, or four registers of decoded values.
  const bool decodes = launch.shape.code != tile::Code::none;
  const int left = count + 2;
  const DType dtype = launch.work->dtype();
  return text(
      "\n  static FUSEMM_INLINE void wgmma(auto* upper, auto* lower, {} a, u64 b, u32 "
      "accumulate) {{\n"
      "    asm volatile(\"{{ .reg .pred p; setp.ne.u32 p, %{}, 0;\"\n"
      "      \"wgmma.mma_async.sync.aligned.m64n{}k{}.{}.{}.{} \"\n"
      "      \"{{{}}}, {}, %{}, p{}; }}\"\n"
      "      :{}\n      : \"r\"(accumulate), \"l\"(b), {});\n  }}\n",
      decodes ? "const u32*" : "u64", count, width, 32 / bytes_of(dtype), is_integer ? "s32" : "f32",
      ptx_type(dtype), ptx_type(segment.right.dtype), join(places, ", "),
      decodes ? text("{{%{}, %{}, %{}, %{}}}", left, left + 1, left + 2, left + 3) : text("%{}", left),
      count + 1, immediates(launch, segment), join(accumulators, ","),
      decodes ? R"("r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))" : R"("l"(a))");
}

}  // namespace fusemm::gpu
