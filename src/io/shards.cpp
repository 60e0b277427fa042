#include "io/shards.hpp"

#include <algorithm>
#include <filesystem>

#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"
#include "io/json.hpp"

namespace fusemm::io {
namespace {

constexpr std::string_view kShardExtension = ".safetensors";

/// The file of each tensor. Empty if the folder has no index.
std::map<std::string, std::string> read_index(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "model.safetensors.index.json";
  std::error_code error;
  if (!exists(symlink_status(path, error))) return {};
  return naming_json(text("in {}, ", path.filename().string()), [&] {
    return parse_json(read_file(path)).at("weight_map").get<std::map<std::string, std::string>>();
  });
}

std::set<std::string> list_shards(const std::string& folder) {
  std::set<std::string> files;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    // macOS leaves a hidden file beside each one that it copies.
    const std::string file = entry.path().filename();
    if (file.ends_with(kShardExtension) && !file.starts_with('.')) files.insert(file);
  }
  if (error) throw InvalidArgument(error.message());
  if (files.empty()) throw InvalidArgument("it has no safetensors file, and no other kind is read");
  return files;
}

std::set<std::string> indexed_shards(const std::map<std::string, std::string>& index,
                                     const std::set<std::string>& present) {
  std::set<std::string> files;
  for (const auto& [name, file] : index) {
    if (!present.contains(file)) {
      throw InvalidArgument(
          text("its index puts '{}' in '{}', which is missing", printable(name), printable(file)));
    }
    files.insert(file);
  }
  return files;
}

/// With no index, only a name such as model-00001-of-00003.safetensors tells that a shard is missing.
void check_shard_count(const std::set<std::string>& files) {
  for (const std::string& file : files) {
    const std::size_t of = file.rfind("-of-");
    if (of == std::string::npos) continue;
    const std::string ending = file.substr(of);
    const auto wanted = to_number<std::int64_t>(ending.substr(4, ending.find('.') - 4));
    const auto found =
        std::ranges::count_if(files, [&](const auto& other) { return other.ends_with(ending); });
    if (wanted <= found) continue;
    throw InvalidArgument(
        text("'{}' is one of {} shards, but it has only {}", printable(file), *wanted, found));
  }
}

}  // namespace

Shards::Shards(const std::string& folder) {
  const std::set<std::string> present = list_shards(folder);
  const std::map<std::string, std::string> index = read_index(folder);
  if (index.empty()) check_shard_count(present);
  for (const std::string& name : index.empty() ? present : indexed_shards(index, present)) {
    const Safetensors& file = files_.emplace_back(std::filesystem::path(folder) / name);
    for (const auto& tensor : file.entries()) {
      const auto [first, is_new] = holders_.emplace(tensor.first, &file);
      if (is_new) continue;
      throw InvalidArgument(text("two files have a tensor '{}': '{}' and '{}'", printable(tensor.first),
                                 first->second->path(), file.path()));
    }
  }
  for (const auto& [name, file] : index) {
    if (contains(name)) continue;
    throw InvalidArgument(
        text("its index puts '{}' in '{}', which lacks it", printable(name), printable(file)));
  }
}

std::vector<std::string> Shards::names() const {
  std::vector<std::string> all;
  all.reserve(holders_.size());
  for (const auto& held : holders_) all.push_back(held.first);
  return all;
}

bool Shards::is_wide_float(const std::string& name) const {
  return contains(name) && safetensors_dtype(holder(name).entries().at(name).type) >= DType::f16;
}

const Safetensors& Shards::holder(const std::string& name) const {
  if (const auto found = holders_.find(name); found != holders_.end()) return *found->second;
  throw InvalidArgument(text("there is no tensor '{}'", printable(name)));
}

TensorView Shards::describe(const std::string& name) const {
  const std::string& type = holder(name).entries().at(name).type;
  const std::optional<DType> dtype = type == "F8_E8M0" ? DType::u8 : safetensors_dtype(type);
  if (!dtype)
    throw Unsupported(text("'{}' has the type {}, which fusemm lacks", printable(name), printable(type)));
  return {nullptr, *dtype, holder(name).shape_as(name, *dtype)};
}

Array Shards::read(const std::string& name) const {
  const TensorView header = describe(name);
  Array array(header.dtype, header.shape);
  read_into(name, array.bytes.data());
  return array;
}

void Shards::read_into(const std::string& name, void* memory) const { holder(name).read_into(name, memory); }

}  // namespace fusemm::io
