// A map from keys to bytes on disk, which any number of threads and processes may share.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fusemm::cache {

/// FUSEMM_CACHE_DIR, or else fusemm in the user's cache folder, read at first use. Empty if there is neither.
const std::string& root();

/// With its parents. A failure shows when a file is made in it.
void make_private_folder(const std::string& path);

/// 32 hexadecimal digits.
std::string digest(std::string_view bytes);

/// Each entry is a file, named by its key's digest. One that is damaged, or that another user could have
/// written, counts as absent.
class DiskStore {
 public:
  struct StoredFile {
    std::string name;
    std::int64_t bytes = 0;
    std::int64_t last_use = 0;  ///< In nanoseconds since the epoch.
  };

  /// With an empty `folder` it holds nothing. Past `max_bytes`, the entries that were used longest ago go.
  DiskStore(std::string folder, std::int64_t max_bytes);

  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] std::int64_t max_bytes() const { return max_bytes_; }

  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;
  /// Logs a failure, and otherwise ignores it.
  void store(std::string_view key, std::string_view bytes) const;
  /// Writes every entry before it replaces any, so a full or read-only disk changes nothing. Throws Error.
  void store_all(const std::vector<std::pair<std::string, std::string>>& keys_and_bytes) const;

  /// Throws an Error that says what to do about it, if storing would fail.
  void check_writable() const;

  /// The one that was used longest ago comes first.
  [[nodiscard]] std::vector<StoredFile> entries() const;
  [[nodiscard]] std::optional<std::string> read(const StoredFile& entry) const;
  /// Removes the entries, and no other file. Throws Error.
  void clear() const;

 private:
  [[nodiscard]] std::optional<std::string> load(const std::string& name, bool is_use) const;
  void trim() const;

  std::string folder_;
  std::int64_t max_bytes_;
};

/// Compiled kernels, by all that each depends on. It holds FUSEMM_CACHE_MB megabytes, 1,024 by default.
const DiskStore& binaries();

}  // namespace fusemm::cache
