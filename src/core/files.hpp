// Finding and reading files. Every failure is an InvalidArgument that names the file and the cause.
#pragma once

#include <sys/stat.h>

#include <cerrno>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace fusemm {

/// As in "cannot write 'a.npy': Permission denied".
[[noreturn]] void fail_to(std::string_view action, std::string_view path, int error = errno);

/// An open file, closed with its owner.
class File {
 public:
  /// `flags` and `mode` are those of open(2).
  File(std::string path, int flags, mode_t mode = 0);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] struct stat status() const;
  /// All that is left. A pipe will do.
  [[nodiscard]] std::string read() const;

  // These two need a regular file.
  [[nodiscard]] std::int64_t size() const;
  void read_at(std::int64_t offset, std::span<char> bytes) const;

 private:
  std::string path_;
  int descriptor_;
};

std::string read_file(const std::string& path);

/// The one name of a file that need not exist yet: absolute, and with links followed.
std::string resolve_path(const std::string& path);

}  // namespace fusemm
