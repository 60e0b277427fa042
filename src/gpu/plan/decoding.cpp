#include "gpu/plan/decoding.hpp"

#include <numeric>
#include <span>

#include "gpu/plan/rejection.hpp"
#include "gpu/plan/tensors.hpp"

namespace fusemm::gpu {
namespace {

/// A thread's word of 4-bit codes is spread over this much of K.
constexpr int kShortestGroup = 32;

bool suits_fp8_cores(const lower::OperandType& operand) {
  return (operand.code == CodeType::e4m3 || operand.code == CodeType::e5m2) &&
         operand.group % kDecodedDepth == 0 && !operand.has_zero_points;
}

tile::Code code_of(CodeType type) {
  switch (type) {
    case CodeType::int4: return tile::Code::int4;
    case CodeType::e2m1: return tile::Code::e2m1;
    case CodeType::int8: return tile::Code::int8;
    case CodeType::e4m3: return tile::Code::e4m3;
    case CodeType::e5m2: return tile::Code::e5m2;
    case CodeType::int2: break;
  }
  throw Rejection{"no main loop decodes int2"};
}

Codes codes_of(std::span<const lower::Coding> codings, std::vector<lower::Access>& panels, bool is_fp8) {
  Codes codes;
  for (std::size_t panel = 0; panel < codings.size(); ++panel) {
    const lower::Coding& coding = codings[panel];
    codes.group = coding.group;
    if (coding.scales) codes.scales.push_back(*coding.scales);
    if (coding.zero_points) codes.zero_points.push_back(*coding.zero_points);
    if (is_fp8) {
      panels[panel].dtype = coding.type == CodeType::e4m3 ? DType::e4m3 : DType::e5m2;
    } else {
      codes.code = code_of(coding.type);
    }
  }
  return codes;
}

/// Its columns become parts of K, several of which may share a group.
tile::TensorRef add_table(Launch& launch, std::vector<lower::Access> panels, std::int64_t group) {
  if (panels.empty()) return {};
  require(are_alike(panels.front(), panels.back()), "the scales of its two panels are laid out differently");
  const std::int64_t parts = group / launch.shape.decoding.part_depth;
  lower::Digits& columns = panels.front().map.column;
  if (!columns.empty() && parts > 1) columns.push_back({parts, 0});
  return add_tensor(launch.tables, panels, 1);
}

}  // namespace

bool decodes(const Gpu& gpu, const lower::OperandType& left, const lower::OperandType& right) {
  if (left.code && right.code) return gpu.has_wgmma() && suits_fp8_cores(left) && suits_fp8_cores(right);
  const lower::OperandType& coded = left.code ? left : right;
  return coded.code != CodeType::int2 && bytes_of(coded.dtype) == 2 && coded.group % kShortestGroup == 0;
}

void read_codings(Work& work, const lower::Product& product) {
  const bool is_fp8 = product.left_coding && !product.panel_codings.empty();
  if (product.left_coding) work.left_codes = codes_of({&*product.left_coding, 1}, work.left, is_fp8);
  work.right_codes = codes_of(product.panel_codings, work.right, is_fp8);
}

void add_decoding(Launch& launch) {
  const Codes& left = launch.work->left_codes;
  const Codes& right = launch.work->right_codes;
  require(!right.is_decoded(), "codes are decoded only on the left, which takes a swap of operands");
  tile::Decoding& decoding = launch.shape.decoding;
  decoding = {.code = left.code,
              .left_scales = !left.scales.empty(),
              .zero_points = !left.zero_points.empty(),
              .right_scales = !right.scales.empty()};
  if (!decoding.left_scales && !decoding.zero_points && !decoding.right_scales) return;
  decoding.part_depth = static_cast<int>(std::gcd(left.group, kDecodedDepth));
  launch.left_scales = add_table(launch, left.scales, left.group);
  launch.zero_points = add_table(launch, left.zero_points, left.group);
  launch.right_scales = add_table(launch, right.scales, right.group);
}

}  // namespace fusemm::gpu
