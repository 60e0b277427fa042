#include "io/safetensors.hpp"

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "core/dtype.hpp"
#include "core/integers.hpp"
#include "core/naming.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "io/json.hpp"

namespace fusemm::io {
namespace {

constexpr std::int64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr const char* kMetadataKey = "__metadata__";

/// In the order of DType.
constexpr std::array<std::string_view, 12> kTypeNames = {"BOOL",    "U8",      "I8",  "I16",  "I32", "I64",
                                                         "F8_E4M3", "F8_E5M2", "F16", "BF16", "F32", "F64"};

Safetensors::TensorInfo to_entry(const nlohmann::json& description) {
  Safetensors::TensorInfo entry{.type = description.at("dtype").get<std::string>(),
                                .shape = integers_of(description.at("shape"))};
  const std::vector<std::int64_t> offsets = integers_of(description.at("data_offsets"));
  if (offsets.size() != 2) throw InvalidArgument("data_offsets must be two numbers");
  entry.begin = offsets[0];
  entry.end = offsets[1];
  return entry;
}

/// The format allows no gap and no overlap.
void check_coverage(const std::map<std::string, Safetensors::TensorInfo>& entries, std::int64_t data_bytes) {
  std::multimap<std::pair<std::int64_t, std::int64_t>, const std::string*> ranges;
  for (const auto& [name, entry] : entries) ranges.emplace(std::pair(entry.begin, entry.end), &name);
  std::int64_t covered = 0;
  for (const auto& [range, name] : ranges) {
    if (range.first != covered || range.second < range.first) {
      throw InvalidArgument(text("tensor '{}' has bytes {} to {}, but those before it end at {}",
                                 printable(*name), range.first, range.second, covered));
    }
    covered = range.second;
  }
  if (covered != data_bytes) {
    throw InvalidArgument(text("its tensors take {} bytes, but {} follow the header", covered, data_bytes));
  }
}

}  // namespace

std::optional<DType> safetensors_dtype(std::string_view type) {
  const auto* found = std::find(kTypeNames.begin(), kTypeNames.end(), type);
  if (found == kTypeNames.end()) return std::nullopt;
  return static_cast<DType>(found - kTypeNames.begin());
}

Safetensors::Safetensors(const std::string& path) : file_(path, O_RDONLY) {
  naming_json(text("cannot read '{}' as safetensors: ", path), [&] { read_header(); });
}

void Safetensors::read_header() {
  const std::int64_t file_bytes = file_.size();
  if (file_bytes < kLengthBytes) throw InvalidArgument(text("it has only {} bytes", file_bytes));
  std::uint64_t length = 0;
  file_.read_at(0, {reinterpret_cast<char*>(&length), kLengthBytes});
  if (length > std::min<std::uint64_t>(kMaxHeaderBytes, file_bytes - kLengthBytes)) {
    throw InvalidArgument(text("its header claims {} bytes, in a file of {}", length, file_bytes));
  }
  std::string source(length, '\0');
  file_.read_at(kLengthBytes, source);
  data_offset_ = kLengthBytes + std::ssize(source);

  for (const auto& member : parse_json(source).get<nlohmann::json::object_t>()) {
    naming_json(text("in '{}', ", printable(member.first)), [&] {
      if (member.first != kMetadataKey) {
        entries_[member.first] = to_entry(member.second);
      } else if (!member.second.is_null()) {
        member.second.get_to(metadata_);
      }
    });
  }
  check_coverage(entries_, file_bytes - data_offset_);
}

const Safetensors::TensorInfo& Safetensors::entry(const std::string& name) const {
  if (const auto found = entries_.find(name); found != entries_.end()) return found->second;
  constexpr std::size_t kListedCharacters = 400;
  const std::string known = join(entries_, ", ", [](const auto& item) { return printable(item.first); });
  throw InvalidArgument(text("'{}' has no tensor '{}': it has {}{}", file_.path(), printable(name),
                             entries_.empty() ? "none" : known.substr(0, kListedCharacters),
                             known.size() > kListedCharacters ? "..." : ""));
}

Array Safetensors::read(const std::string& name) const {
  const std::string& type = entry(name).type;
  const std::optional<DType> dtype = safetensors_dtype(type);
  if (!dtype) {
    throw InvalidArgument(text("tensor '{}' of '{}' has type {}, and the known ones are {}", printable(name),
                               file_.path(), printable(type), join(kTypeNames, ", ")));
  }
  Array array(*dtype, shape_as(name, *dtype));
  read_into(name, array.bytes.data());
  return array;
}

Dims Safetensors::shape_as(const std::string& name, DType dtype) const {
  const TensorInfo& found = entry(name);
  return naming([&] { return text("cannot read tensor '{}' of '{}': ", printable(name), file_.path()); },
                [&] {
                  const Dims shape(found.shape);
                  if (const std::int64_t wanted = dense_bytes(shape, bytes_of(dtype));
                      wanted != found.end - found.begin) {
                    throw InvalidArgument(text("{} {} takes {} bytes, but it has {}", to_string(dtype),
                                               to_string(shape), wanted, found.end - found.begin));
                  }
                  return shape;
                });
}

void Safetensors::read_into(const std::string& name, void* memory) const {
  const TensorInfo& found = entry(name);
  file_.read_at(data_offset_ + found.begin,
                {static_cast<char*>(memory), static_cast<std::size_t>(found.end - found.begin)});
}

std::string find_loss(const std::string& path, const std::set<std::string>& tensors, std::string_view key) {
  try {
    const Safetensors file(path);
    for (const auto& entry : file.entries()) {
      if (!tensors.contains(entry.first)) return text("would lose its tensor '{}'", printable(entry.first));
    }
    for (const auto& item : file.metadata()) {
      if (item.first != key) return text("would lose its metadata '{}'", printable(item.first));
    }
    return {};
  } catch (const InvalidArgument&) {
    return "holds something other than safetensors";
  }
}

void write_safetensors(NewFile& file, NamedTensors tensors, const Metadata& metadata) {
  // With the widest first, every tensor is aligned for readers that map the file.
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return bits_of(a.second.dtype) > bits_of(b.second.dtype);
  });
  nlohmann::json header = nlohmann::json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  std::int64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    if (name == kMetadataKey) throw InvalidArgument(text("a tensor cannot be named {}", name));
    if (header.contains(name)) throw InvalidArgument(text("the name '{}' occurs twice", printable(name)));
    const std::int64_t end = offset + std::ssize(row_major_bytes(tensor));
    header[name] = {{"dtype", kTypeNames.at(static_cast<int>(tensor.dtype))},
                    {"shape", tensor.shape},
                    {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string source = naming_json("cannot write safetensors: ", [&] { return header.dump(); });
  source.resize(round_up(std::ssize(source), kLengthBytes), ' ');
  const std::uint64_t length = source.size();
  file.write({reinterpret_cast<const char*>(&length), kLengthBytes});
  file.write(source);
  for (const auto& named : tensors) file.write(row_major_bytes(named.second));
}

void write_safetensors(const std::string& path, NamedTensors tensors, const Metadata& metadata) {
  NewFile file(path);
  write_safetensors(file, std::move(tensors), metadata);
  file.flush();
  file.commit();
}

}  // namespace fusemm::io
