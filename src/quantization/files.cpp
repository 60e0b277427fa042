// Quantized tensors in safetensors files. They are stored as the parts that Quantized's constructor takes, so
// the form in memory is free to change.

#include <sys/stat.h>

#include <deque>

#include "core/convert.hpp"
#include "core/interrupt.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "io/json.hpp"
#include "io/safetensors.hpp"
#include "quantization/quantized.hpp"

namespace fusemm {
namespace {

using quantization::kQuantizedKey;

/// The second adds column orders. A file without any is written as the first.
constexpr std::int64_t kFirstVersion = 1;
constexpr std::int64_t kOrderedVersion = 2;

nlohmann::json description_of(const Quantized::State& state) {
  const QuantizedForm& form = state.form;
  nlohmann::json description = {{"type", to_string(form.type)},
                                {"block", to_string(form.block)},
                                {"scale_dtype", to_string(form.scale_type)},
                                {"shape", form.shape},
                                {"dtype", to_string(state.dtype)},
                                {"has_zero_points", form.has_zero_points},
                                {"transposed", form.transposed}};
  if (form.has_column_order) description["has_column_order"] = true;
  return description;
}

double read_tensor_scale(const io::Safetensors& file, const std::string& name) {
  const io::Array scale = file.read(name + ".tensor_scale");
  if (scale.dtype == DType::f32 && scale.shape.empty())
    return load_element(scale.bytes.data(), scale.dtype).real;
  throw InvalidArgument(
      text("tensor_scale is {} {}, but it must be f32 []", to_string(scale.dtype), to_string(scale.shape)));
}

Quantized read_quantized(const io::Safetensors& file, const std::string& name,
                         const nlohmann::json& description, const MemoryOptions& memory) {
  const io::Array data = file.read(name + ".data");
  const io::Array scales = file.read(name + ".scales");
  QuantizedParts parts{.data = data.view(),
                       .scales = scales.view(),
                       .type = parse_code_type(description.at("type").get<std::string>()),
                       .block = parse_block_shape(description.at("block").get<std::string>()),
                       .shape = Dims(io::integers_of(description.at("shape"))),
                       .dtype = parse_dtype(description.at("dtype").get<std::string>())};
  const ScaleType scale_type = parse_scale_type(description.at("scale_dtype").get<std::string>());
  if (scales.dtype != dtype_of_scales(scale_type)) {
    throw InvalidArgument(
        text("scales is {}, but scale_dtype is {}", to_string(scales.dtype), to_string(scale_type)));
  }
  if (scale_type == ScaleType::ue4m3) parts.tensor_scale = read_tensor_scale(file, name);
  const auto optional_part = [&](const std::string& part, bool exists) -> std::optional<io::Array> {
    if (exists) return file.read(name + "." + part);
    if (!file.entries().contains(name + "." + part)) return std::nullopt;
    throw InvalidArgument(text("it holds {0}, but has_{0} is false", part));
  };
  const auto zero_points = optional_part("zero_points", description.at("has_zero_points").get<bool>());
  if (zero_points) parts.zero_points = zero_points->view();
  const auto order = optional_part("column_order", description.value("has_column_order", false));
  if (order) parts.column_order = order->view();
  const Quantized quantized(parts, memory);
  return description.at("transposed").get<bool>() ? quantized.transposed() : quantized;
}

nlohmann::json::object_t read_descriptions(const io::Safetensors& file) {
  const auto found = file.metadata().find(kQuantizedKey);
  if (found == file.metadata().end()) {
    throw InvalidArgument(
        text("its metadata has no '{}', so save_quantized did not write it", kQuantizedKey));
  }
  const nlohmann::json header = io::parse_json(found->second);
  if (const std::int64_t version = io::integer_of(header.at("version"));
      version < kFirstVersion || version > kOrderedVersion) {
    throw Unsupported(text("it has format version {}, but this release reads only versions {} and {}",
                           version, kFirstVersion, kOrderedVersion));
  }
  return header.at("tensors").get<nlohmann::json::object_t>();
}

void check_replaceable(const std::string& path, const NamedQuantized& tensors) {
  struct stat found {};
  if (stat(path.c_str(), &found) != 0 || !S_ISREG(found.st_mode) || found.st_size == 0) return;
  std::set<std::string> names;
  for (const auto& named : tensors) names.insert(named.first);
  const std::string loss = (found.st_mode & S_IWUSR) == 0 ? "is read-only" : find_quantized_loss(path, names);
  if (!loss.empty())
    throw InvalidArgument(text("'{}' {}: name another file, or set force to replace it", path, loss));
}

}  // namespace

std::string find_quantized_loss(const std::string& path, const std::set<std::string>& names) {
  std::set<std::string> parts;
  for (const std::string& name : names) {
    for (const char* part : {".data", ".scales", ".zero_points", ".tensor_scale", ".column_order"})
      parts.insert(name + part);
  }
  return io::find_loss(path, parts, kQuantizedKey);
}

void save_quantized(const std::string& path, const NamedQuantized& tensors, void* stream, bool force) {
  if (!force) check_replaceable(path, tensors);
  std::deque<io::Array> arrays;
  io::NamedTensors views;
  nlohmann::json::object_t descriptions;
  std::int64_t version = kFirstVersion;
  for (const auto& [name, quantized] : tensors) {
    stop_if_interrupted();
    for (auto& [part, array] : quantization::parts_of(quantized, stream))
      views.emplace_back(text("{}.{}", name, part), arrays.emplace_back(std::move(array)).view());
    descriptions.emplace(name, description_of(*quantized.state()));
    if (quantized.state()->form.has_column_order) version = kOrderedVersion;
  }
  const nlohmann::json header = {{"version", version}, {"tensors", std::move(descriptions)}};
  const std::string source = io::with_json_errors([&] { return header.dump(); });
  io::write_safetensors(path, std::move(views), {{kQuantizedKey, source}});
}

NamedQuantized load_quantized(const std::string& path, Device device, const MemoryOptions& memory) {
  return quantization::load_some(path, std::nullopt, device, memory);
}

NamedQuantized quantization::load_some(const std::string& path,
                                       const std::optional<std::set<std::string>>& names, Device device,
                                       const MemoryOptions& memory) {
  const io::Safetensors file(path);
  auto descriptions =
      io::naming_json(text("cannot load '{}': ", path), [&] { return read_descriptions(file); });
  if (names) {
    for (const std::string& name : *names) {
      if (!descriptions.contains(name))
        throw InvalidArgument(text("cannot load '{}' of '{}': it has no such tensor", printable(name), path));
    }
    std::erase_if(descriptions, [&](const auto& named) { return !names->contains(named.first); });
  }
  NamedQuantized tensors;
  for (const auto& named : descriptions) {
    stop_if_interrupted();
    io::naming_json(text("cannot load '{}' of '{}': ", printable(named.first), path), [&] {
      tensors.emplace(named.first,
                      read_quantized(file, named.first, named.second, memory).to(device, memory));
    });
  }
  return tensors;
}

}  // namespace fusemm
