#include "gpu/model/scales.hpp"

#include "core/quantized_form.hpp"
#include "target/model/fault.hpp"

namespace fusemm::model {
namespace {

void check_decoding(const gpu::Launch& launch) {
  using gpu::Loop;
  const tile::Shape& shape = launch.shape;
  const tile::Decoding& decoding = shape.decoding;
  const gpu::Codes& left = launch.work->left_codes;
  const gpu::Codes& right = launch.work->right_codes;
  require(decoding.code == left.code && decoding.left_scales == !left.scales.empty() &&
              decoding.zero_points == !left.zero_points.empty() &&
              decoding.right_scales == !right.scales.empty() && !right.is_decoded() &&
              right.zero_points.empty(),
          "it does not decode what its operands hold");
  if (left.is_decoded()) {
    require(launch.loop == Loop::gemv ||
                (launch.loop != Loop::simt && shape.tile_k == kCodeRun && bytes_of(launch.right.dtype) == 2),
            "it cannot decode a step of {} to {}", shape.tile_k, to_string(launch.right.dtype));
    require(launch.left.dtype == DType::u8 && !launch.left.ref.transposed() && shape.tile_k % kCodeRun == 0,
            "codes are read as whole runs of bytes along K");
  }
  if (!decoding.left_scales && !decoding.zero_points && !decoding.right_scales) return;
  const int part = decoding.part_depth;
  require(part == kCodeRun || (left.is_decoded() && (part == kCodeRun / 2 || part == kCodeRun / 4)),
          "it cannot apply a scale to each {} of K", part);
  const bool scales_codes = left.is_decoded() && !decoding.right_scales &&
                            (launch.loop != Loop::wgmma || launch.right.dtype == DType::bf16);
  require(launch.loop == Loop::wgmma && shape.chunk_steps > 0 ? shape.chunk_steps == 1 : scales_codes,
          "it would leave out its scales");
  for (const gpu::Codes* codes : {&left, &right}) {
    require(codes->group % part == 0, "parts of {} of K straddle groups of {}", part, codes->group);
  }
}

double rounded_to(DType dtype, double value) { return convert({.real = value}, DType::f64, dtype).real; }

}  // namespace

Scales::Scales(const Parameters& parameters) : launch_(parameters.launch) {
  check_decoding(launch_);
  const auto table = [&](bool exists, const tile::TensorRef& ref, int panels) {
    Table tensors;
    for (int panel = 0; exists && panel < panels; ++panel)
      tensors.push_back(parameters.tensor(ref, sizeof(float), panel));
    return tensors;
  };
  const tile::Shape& shape = launch_.shape;
  scales_ = {table(shape.decoding.left_scales, launch_.left_scales, shape.left_panels),
             table(shape.decoding.right_scales, launch_.right_scales, shape.right_panels)};
  zero_points_[0] = table(shape.decoding.zero_points, launch_.zero_points, shape.left_panels);
}

void Scales::apply(const OperandView& view, int panel, const Place& place, Range ks, Matrix& values) const {
  const Table& scales = scales_[static_cast<int>(view.side)];
  const Table& zero_points = zero_points_[static_cast<int>(view.side)];
  if (scales.empty() && zero_points.empty()) return;
  const int part_depth = launch_.shape.decoding.part_depth;
  for (std::int64_t row = 0; row < view.rows_inside(place); ++row) {
    for (std::int64_t first = ks.begin; first < ks.end; first += part_depth) {
      const auto entry = [&](const Table& table, double otherwise) {
        if (table.empty()) return otherwise;
        const std::int64_t offset =
            table[panel].offset(place.tile.batch, view.first_row(place) + row, first / part_depth);
        return load_element(table[panel].read(offset), DType::f32).real;
      };
      const double scale = entry(scales, 1);
      const double zero_point = entry(zero_points, 0);
      for (std::int64_t k = first; k < std::min(first + part_depth, ks.end); ++k) {
        double& value = values.row(k - ks.begin)[row];
        value = decoded(value, zero_point, scale);
      }
    }
  }
}

double Scales::decoded(double code, double zero_point, double scale) const {
  const DType dtype = launch_.right.dtype;
  if (launch_.loop == gpu::Loop::wgmma) {
    const double value = (zero_point == 0 ? code : rounded_to(dtype, code - zero_point)) * scale;
    const bool scales_sums = launch_.shape.chunk_steps > 0;
    return scales_sums ? value : rounded_to(dtype, value);
  }
  const float value = static_cast<float>(code - zero_point) * static_cast<float>(scale);
  return launch_.loop == gpu::Loop::mma ? rounded_to(dtype, value) : value;
}

}  // namespace fusemm::model
