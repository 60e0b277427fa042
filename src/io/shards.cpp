#include "io/shards.hpp"

#include <filesystem>

#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "io/json.hpp"

namespace fusemm::io {
namespace {

void check_index(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "model.safetensors.index.json";
  std::error_code error;
  if (!exists(path, error)) return;
  const auto files = naming_json(text("in {}, ", path.filename().string()), [&] {
    return parse_json(read_file(path)).at("weight_map").get<std::map<std::string, std::string>>();
  });
  for (const auto& [name, file] : files) {
    if (exists(folder / file, error)) continue;
    throw InvalidArgument(
        text("its index puts '{}' in '{}', which is missing", printable(name), printable(file)));
  }
}

}  // namespace

Shards::Shards(const std::string& folder) {
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (entry.path().extension() != ".safetensors") continue;
    const Safetensors& file = files_.emplace_back(entry.path().string());
    for (const auto& tensor : file.entries()) {
      if (holders_.emplace(tensor.first, &file).second) continue;
      throw InvalidArgument(text("two files have a tensor '{}'", printable(tensor.first)));
    }
  }
  if (error) throw InvalidArgument(error.message());
  check_index(folder);
}

std::string Shards::type_of(const std::string& name) const {
  const auto found = holders_.find(name);
  return found == holders_.end() ? "" : found->second->entries().at(name).type;
}

std::optional<Array> Shards::find(const std::string& name) const {
  const auto found = holders_.find(name);
  if (found == holders_.end()) return std::nullopt;
  return type_of(name) == "F8_E8M0" ? found->second->read_as(name, DType::u8) : found->second->read(name);
}

Array Shards::read(const std::string& name) const {
  if (auto array = find(name)) return std::move(*array);
  throw InvalidArgument(text("there is no tensor '{}'", printable(name)));
}

}  // namespace fusemm::io
