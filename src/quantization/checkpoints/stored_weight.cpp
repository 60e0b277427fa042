#include "quantization/checkpoints/stored_weight.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "quantization/quantized.hpp"

namespace fusemm::quantization {
namespace {

Dims oriented(const StoredPart& part, const Dims& shape) {
  return part.is_transposed ? transposed_shape(shape) : shape;
}

io::Array read_part(const io::Shards& shards, const StoredPart& part) {
  io::Array array(part.dtype, part.shape);
  shards.read_into(part.name, array.bytes.data());
  if (part.is_transposed) return transposed_copy(array);
  return array;
}

int half_range(const WordPacking& packing) { return 1 << (packing.bits - 1); }

/// The columns by group. Empty if they lie so already.
std::vector<std::int32_t> read_column_order(const io::Shards& shards, const StoredPart& part,
                                            const QuantizedForm& form) {
  const std::vector<std::int64_t> groups = read_integers(shards, part);
  // compressed-tensors fills it with -1 until it is used.
  if (std::ranges::all_of(groups, [](std::int64_t group) { return group == -1; })) return {};
  if (!std::equal(groups.begin() + form.k(), groups.end(), groups.begin())) {
    throw Unsupported(text("'{}' orders the columns of each matrix differently", printable(part.name)));
  }
  std::vector<std::int32_t> order(form.k());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::int32_t column) { return groups[column]; });
  for (std::int64_t place = 0; place < form.k(); ++place) {
    if (groups[order[place]] == place / form.group()) continue;
    throw InvalidArgument(text("'{}' puts column {} in group {}, but there must be {} groups of {} columns",
                               printable(part.name), order[place], groups[order[place]], form.groups(),
                               std::min(form.group(), form.k())));
  }
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

io::Array read_codes(const io::Shards& shards, const StoredWeight& weight,
                     std::span<const std::int32_t> order) {
  io::Array codes = read_part(shards, weight.codes);
  const std::optional<WordPacking>& packing = weight.codes.packing;
  if (!packing && order.empty()) return codes;
  const int bits = bits_of(weight.form.type);
  return repack(std::move(codes), packing.value_or(WordPacking{bits}), weight.form.shape,
                {bits, packing ? -half_range(*packing) : 0, order});
}

void add_one_to_each_field(io::Array& words, int bits) {
  const std::uint32_t ones = ~0U / ((1U << bits) - 1);
  for (std::size_t byte = 0; byte < words.bytes.size(); byte += sizeof ones) {
    std::uint32_t word = 0;
    std::memcpy(&word, &words.bytes[byte], sizeof word);
    word += ones;
    std::memcpy(&words.bytes[byte], &word, sizeof word);
  }
}

io::Array unpack_zero_points(io::Array words, const WordPacking& packing, const StoredWeight& weight) {
  if (weight.zero_point_bias == ZeroPointBias::by_word) add_one_to_each_field(words, packing.bits);
  io::Array points = repack(std::move(words), packing, BlockGrid(weight.form).shape, {});
  points.dtype = DType::i8;
  const int bias = weight.zero_point_bias == ZeroPointBias::by_field ? 1 : 0;
  const int half = half_range(packing);
  for (char& point : points.bytes) {
    point = static_cast<char>((static_cast<std::uint8_t>(point) + bias) % (2 * half) - half);
  }
  return points;
}

/// Nothing if all are zero, which would only slow the weight's products.
std::optional<io::Array> read_zero_points(const io::Shards& shards, const StoredWeight& weight) {
  if (!weight.zero_points) return std::nullopt;
  const StoredPart& part = *weight.zero_points;
  io::Array points = read_part(shards, part);
  if (part.packing) points = unpack_zero_points(std::move(points), *part.packing, weight);
  const auto all_are = [&](int value) {
    return std::ranges::all_of(points.bytes, [&](char point) { return point == static_cast<char>(value); });
  };
  if (all_are(0)) return std::nullopt;
  if (weight.is_said_to_be_symmetric && (all_are(1) || all_are(-1))) {
    throw InvalidArgument(
        text("it is symmetric, but all of '{}' are off by one: checkpoint_format names the "
             "wrong version",
             printable(part.name)));
  }
  return points;
}

/// As factors.
std::vector<double> read_global_scales(const io::Shards& shards, const StoredPart& part, bool divides) {
  const io::Array array = shards.read(part.name);
  std::vector<double> factors;
  for (std::size_t byte = 0; byte < array.bytes.size(); byte += bytes_of(array.dtype)) {
    const double value = load_element(&array.bytes[byte], array.dtype).real;
    factors.push_back(divides ? 1 / value : value);
    if (std::isfinite(factors.back())) continue;
    throw InvalidArgument(text("'{}' is {}, so no value would be finite", printable(part.name), value));
  }
  return factors;
}

/// A Quantized has one tensor scale, so a stack with several holds the products.
io::Array scaled_by_matrix(const io::Array& scales, const std::vector<double>& factors) {
  io::Array products(DType::f32, scales.shape);
  const std::int64_t count = element_count(scales.shape);
  for (std::int64_t index = 0; index < count; ++index) {
    const double scale = load_element(&scales.bytes[index * bytes_of(scales.dtype)], scales.dtype).real;
    store_element(&products.bytes[index * bytes_of(DType::f32)],
                  {.real = scale * factors[index / (count / std::ssize(factors))]}, DType::f64, DType::f32);
  }
  return products;
}

}  // namespace

Dims StoredPart::matrix_shape() const {
  if (shape.size() < 2) refuse("a matrix, or a stack of them");
  return oriented(*this, shape);
}

void StoredPart::refuse(std::string_view wanted) const {
  throw InvalidArgument(
      text("'{}' is {} {}, but it must be {}", printable(name), to_string(dtype), to_string(shape), wanted));
}

void StoredPart::require(DType wanted_dtype, const Dims& wanted_shape) const {
  const Dims wanted = oriented(*this, wanted_shape);
  if (dtype != wanted_dtype || shape != wanted)
    refuse(text("{} {}", to_string(wanted_dtype), to_string(wanted)));
}

Dims StoredWeight::shape() const { return is_grouped_by_outputs ? transposed_shape(form.shape) : form.shape; }

void StoredWeight::check() const {
  check_form(form, dtype);
  const BlockGrid grid(form);
  TensorView data(nullptr, codes.dtype, codes.matrix_shape());
  if (codes.packing) {
    codes.require(DType::i32, codes.packing->packed(form.shape));
    data = {nullptr, DType::i32, WordPacking{bits_of(form.type)}.packed(form.shape)};
  }
  if (zero_points && zero_points->packing)
    zero_points->require(DType::i32, zero_points->packing->packed(grid.shape));
  QuantizedParts parts{data,       {nullptr, scales.dtype, oriented(scales, scales.shape)},
                       form.type,  form.block,
                       form.shape, dtype};
  if (global_scale) {
    const std::int64_t count = element_count(global_scale->shape);
    if (!is_floating(global_scale->dtype) || count == 0 || (count != 1 && count != grid.matrices)) {
      global_scale->refuse("one floating-point number, or one for each matrix");
    }
    parts.tensor_scale = 1;
  }
  form_of(parts);
  if (group_indices && element_count(group_indices->shape) != form.k() &&
      element_count(group_indices->shape) != grid.matrices * form.k()) {
    group_indices->refuse(text("an integer for each of {} columns", form.k()));
  }
}

Quantized StoredWeight::read(const io::Shards& shards, const MemoryOptions& memory) const {
  std::vector<std::int32_t> order;
  if (group_indices) order = read_column_order(shards, *group_indices, form);
  const io::Array data = read_codes(shards, *this, order);
  const std::optional<io::Array> points = read_zero_points(shards, *this);
  io::Array block_scales = read_part(shards, scales);
  std::optional<double> tensor_scale;
  if (global_scale) {
    const std::vector<double> factors = read_global_scales(shards, *global_scale, global_scale_divides);
    if (std::ranges::count(factors, factors[0]) == std::ssize(factors)) {
      tensor_scale = factors[0];
    } else {
      block_scales = scaled_by_matrix(block_scales, factors);
    }
  }
  QuantizedParts parts{data.view(), block_scales.view(), form.type, form.block, form.shape, dtype};
  parts.tensor_scale = tensor_scale;
  if (points) parts.zero_points = points->view();
  if (!order.empty()) parts.column_order = TensorView(order.data(), DType::i32, {form.k()});
  std::optional<io::Array> stored_order;
  if (column_order) parts.column_order = stored_order.emplace(read_part(shards, *column_order)).view();
  const Quantized weight(parts, memory);
  return is_grouped_by_outputs ? weight.transposed() : weight;
}

std::vector<std::int64_t> read_integers(const io::Shards& shards, const StoredPart& part) {
  if (!is_integer(part.dtype)) part.refuse("of integers");
  const io::Array array = shards.read(part.name);
  std::vector<std::int64_t> values;
  for (std::size_t byte = 0; byte < array.bytes.size(); byte += bytes_of(array.dtype)) {
    values.push_back(load_element(&array.bytes[byte], array.dtype).integer);
  }
  return values;
}

}  // namespace fusemm::quantization
