#include <algorithm>
#include <list>
#include <map>
#include <set>

#include "call.hpp"
#include "core/convert.hpp"
#include "core/dtype.hpp"
#include "io/npy.hpp"
#include "io/safetensors.hpp"
#include "location.hpp"
#include "output.hpp"
#include "overwriting.hpp"
#include "quantization/quantized.hpp"
#include "tune/rig.hpp"

namespace fusemm::cli {
namespace {

/// Nothing, unless the location is that of a tensor that save_quantized() wrote.
std::optional<Quantized> find_quantized(const std::string& name, const Location& location) {
  if (!location.is_safetensors()) return std::nullopt;
  const io::Safetensors file(location.path);
  const std::string& wanted = location.tensor.empty() ? name : location.tensor;
  if (!file.metadata().contains(quantization::kQuantizedKey) || file.entries().contains(wanted))
    return std::nullopt;
  const NamedQuantized all = load_quantized(location.path);
  if (location.tensor.empty() && all.size() == 1) return all.begin()->second;
  if (all.contains(wanted)) return all.at(wanted);
  throw InvalidArgument(text("'{}' has no tensor '{}': it has {}", location.path, wanted,
                             join(all, ", ", [](const auto& named) { return printable(named.first); })));
}

io::Array load(const std::string& name, const Location& location) {
  if (!location.is_safetensors()) return io::read_npy(location.path);
  const io::Safetensors file(location.path);
  if (!location.tensor.empty()) return file.read(location.tensor);
  return file.read(file.entries().size() == 1 ? file.entries().begin()->first : name);
}

/// An earlier result under the same name is no loss.
void check_outputs(const std::vector<Location>& outputs, bool force, const std::vector<std::string>& inputs) {
  std::map<std::string, std::set<std::string>> tensors_by_path;
  for (const Location& output : outputs) tensors_by_path[output.path].insert(output.tensor);
  for (const auto& file : tensors_by_path) {
    check_output(file.first, force, inputs, [&]() -> std::string {
      if (!file.second.contains("")) return io::find_loss(file.first, file.second);
      return io::is_npy(file.first) ? "" : "holds something other than an array";
    });
  }
}

/// One for each result, or none.
std::vector<Location> locate_outputs(const std::vector<std::string>& given,
                                     std::span<const TensorView> results) {
  std::vector<Location> outputs(given.begin(), given.end());
  if (outputs.size() == 1 && outputs[0].is_safetensors() && outputs[0].tensor.empty()) {
    outputs.resize(results.size(), Location(given[0]));
  }
  if (!outputs.empty() && outputs.size() != results.size()) {
    throw InvalidArgument(text("the program has {} results, but {} outputs were given: each needs one",
                               results.size(), outputs.size()));
  }
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    Location& output = outputs[index];
    if (output.is_safetensors()) {
      if (output.tensor.empty()) output.tensor = text("result{}", index);
    } else if (output.path.ends_with(".npy")) {
      io::check_npy_type(results[index].dtype);
    } else {
      throw InvalidArgument(text("output '{}' must end in .npy or .safetensors", output.path));
    }
    output.path = resolve_path(output.path);
    for (const Location& earlier : std::span(outputs).first(index)) {
      if (earlier.path != output.path ||
          (earlier.tensor != output.tensor && !earlier.tensor.empty() && !output.tensor.empty()))
        continue;
      throw InvalidArgument(text("output '{}' is given twice", given[index]));
    }
  }
  return outputs;
}

/// No file is replaced until all are written.
void save(const std::vector<Location>& outputs, const std::vector<io::Array>& results) {
  std::map<std::string, io::NamedTensors> by_path;
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    by_path[outputs[index].path].emplace_back(outputs[index].tensor, results[index].view());
  }
  NewFiles files;
  for (const auto& [path, tensors] : by_path) {
    NewFile& file = files.add(path);
    if (tensors[0].first.empty()) {
      io::write_npy(file, tensors[0].second);
    } else {
      io::write_safetensors(file, tensors);
    }
    file.flush();
  }
  files.commit();
}

/// An update has the layout of its argument's file, which may be column-major.
io::Array in_row_major(io::Array array) {
  if (array.strides == contiguous_strides(array.shape)) return array;
  io::Array copy(array.dtype, array.shape);
  jit([](const Value& x) { return x; })({array.view()}, {copy.view()});
  return copy;
}

std::string preview(const io::Array& array) {
  constexpr std::int64_t kShown = 8;
  std::string line = describe_type(array.view()) + ":";
  const std::int64_t count = element_count(array.shape);
  for (std::int64_t index = 0; index < std::min(count, kShown); ++index) {
    const Element element = load_element(&array.bytes[index * bytes_of(array.dtype)], array.dtype);
    line += is_floating(array.dtype) ? text(" {:.7g}", element.real) : text(" {}", element.integer);
  }
  return line + (count > kShown ? " ...\n" : "\n");
}

}  // namespace

void run(const RunRequest& request) {
  std::list<io::Array> inputs;
  std::vector<std::string> input_paths = files_read_by(request.call);
  ProgramCall call(request.call, [&](const std::string& name, std::string_view value) -> InputTensor {
    const Location location(value);
    input_paths.push_back(location.path);
    if (const auto quantized = find_quantized(name, location)) return *quantized;
    return inputs.emplace_back(load(name, location)).view();
  });
  const std::vector<Location> outputs = locate_outputs(request.outputs, call.operands().results);
  check_outputs(outputs, request.force, input_paths);

  const std::unique_ptr<tune::Rig> rig = tune::rig_for(call.device(), nullptr);
  std::vector<std::shared_ptr<void>> memory;
  call.place([&](const TensorView& tensor, std::optional<std::size_t> position) {
    if (position && call.device() == Device::cpu()) return tensor.data;
    const auto bytes = static_cast<std::size_t>(io::dense_bytes(tensor.shape, bytes_of(tensor.dtype)));
    void* const address = memory.emplace_back(rig->allocate(bytes)).get();
    if (position) rig->copy(address, tensor.data, bytes);
    return address;
  });
  call.place_quantized(
      [&](const Quantized& quantized, std::size_t /*position*/) { return quantized.to(call.device()); });
  const api::Operands operands = call.operands();
  call.traced().variant_to_run(operands, nullptr)->run(operands, {});

  std::vector<io::Array> results;
  for (const TensorView& result : operands.results) {
    io::Array stored(result.dtype, result.shape);
    rig->copy(stored.bytes.data(), result.data, stored.bytes.size());
    stored.strides = result.strides;
    results.push_back(in_row_major(std::move(stored)));
  }
  check_outputs(outputs, request.force, input_paths);  // The work may have taken long.
  if (!outputs.empty()) return save(outputs, results);
  for (const io::Array& result : results) print(preview(result));
}

}  // namespace fusemm::cli
