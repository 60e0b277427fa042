// safetensors files: named tensors, and text about them.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/files.hpp"
#include "core/new_file.hpp"
#include "io/array.hpp"

namespace fusemm::io {

using Metadata = std::map<std::string, std::string>;
using NamedTensors = std::vector<std::pair<std::string, TensorView>>;

/// The DType for a type's name in a file, such as "BF16", if there is one.
std::optional<DType> safetensors_dtype(std::string_view type);

/// An open file whose header has been checked. Every error is an InvalidArgument that names the file.
class Safetensors {
 public:
  struct TensorInfo {
    std::string type;  ///< As the file spells it, such as "BF16". It need not be one of ours.
    std::vector<std::int64_t> shape;
    std::int64_t begin = 0;  ///< In bytes from the end of the header.
    std::int64_t end = 0;
  };

  explicit Safetensors(const std::string& path);

  [[nodiscard]] const std::string& path() const { return file_.path(); }
  [[nodiscard]] const Metadata& metadata() const { return metadata_; }
  [[nodiscard]] const std::map<std::string, TensorInfo>& entries() const { return entries_; }

  /// Reads that tensor, and no other.
  [[nodiscard]] Array read(const std::string& name) const;
  /// Throws unless elements of `dtype` fill the tensor's bytes.
  [[nodiscard]] Dims shape_as(const std::string& name, DType dtype) const;
  /// Its bytes, whatever their type.
  void read_into(const std::string& name, void* memory) const;

 private:
  void read_header();
  [[nodiscard]] const TensorInfo& entry(const std::string& name) const;

  File file_;
  std::int64_t data_offset_ = 0;
  Metadata metadata_;
  std::map<std::string, TensorInfo> entries_;
};

/// What replacing the file would lose, apart from these tensors and this key of metadata, as in "would lose
/// its tensor 'w'". Empty if nothing.
std::string find_loss(const std::string& path, const std::set<std::string>& tensors,
                      std::string_view key = {});

/// Of row-major host tensors.
void write_safetensors(NewFile& file, NamedTensors tensors, const Metadata& metadata = {});
/// The file appears whole or not at all.
void write_safetensors(const std::string& path, NamedTensors tensors, const Metadata& metadata = {});

}  // namespace fusemm::io
