#include "core/files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>
#include <utility>

#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm {

void fail_to(std::string_view action, std::string_view path, int error) {
  throw InvalidArgument(text("cannot {} '{}': {}", action, path, std::generic_category().message(error)));
}

std::string resolve_path(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  fs::path real = fs::weakly_canonical(fs::absolute(path, error), error);
  // That stops at a link whose target does not exist yet.
  constexpr int kMostLinks = 40;
  for (int links = 0; !error; ++links) {
    std::error_code is_no_link;
    const fs::path target = fs::read_symlink(real, is_no_link);
    if (is_no_link) break;
    if (links == kMostLinks) fail_to("find", path, ELOOP);
    real = fs::weakly_canonical(real.parent_path() / target, error);
  }
  if (error) fail_to("find", path, error.value());
  return real;
}

File::File(std::string path, int flags, mode_t mode)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  if (descriptor_ < 0) fail_to("open", path_);
}

File::~File() { close(descriptor_); }

struct stat File::status() const {
  struct stat found {};
  if (fstat(descriptor_, &found) != 0) fail_to("read", path_);
  return found;
}

std::string File::read() const {
  constexpr std::size_t kSpare = 4096;
  const struct stat found = status();
  std::string bytes((S_ISREG(found.st_mode) ? found.st_size : 0) + kSpare, '\0');
  std::size_t size = 0;
  while (const ssize_t count = ::read(descriptor_, &bytes[size], bytes.size() - size)) {
    if (count < 0 && errno != EINTR) fail_to("read", path_);
    if (count > 0) size += count;
    if (size == bytes.size()) bytes.resize(2 * size);
  }
  bytes.resize(size);
  return bytes;
}

std::int64_t File::size() const {
  const struct stat found = status();
  if (!S_ISREG(found.st_mode)) throw InvalidArgument(text("'{}' is not a regular file", path_));
  return found.st_size;
}

void File::read_at(std::int64_t offset, std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (count == 0) throw InvalidArgument(text("'{}' ends early, at byte {}", path_, offset));
    if (count < 0 && errno != EINTR) fail_to("read", path_);
    if (count < 0) continue;
    bytes = bytes.subspan(count);
    offset += count;
  }
}

std::string read_file(const std::string& path) { return File(path, O_RDONLY).read(); }

}  // namespace fusemm
