#include "cache/store.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <memory>
#include <system_error>

#include "core/environment.hpp"
#include "core/files.hpp"
#include "core/log.hpp"
#include "core/new_file.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cache {
namespace {

constexpr std::size_t kDigits = 32;
constexpr std::int64_t kNanoseconds = 1'000'000'000;
/// A draft this old was left by a writer that died.
constexpr std::int64_t kAbandonedSeconds = 3600;

/// An entry's first line: the format's version, and a checksum that also ties the bytes to their name.
std::string header(std::string_view name, std::string_view bytes) {
  return text("fusemm 1 {}\n", digest(digest(bytes).append(name)));
}

bool is_entry(std::string_view name) {
  return name.size() == kDigits && name.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool is_draft(std::string_view name) { return name.starts_with(NewFile::kDraftPrefix); }

/// Kernels are code, so only the user's own files will do, or those that root put in an image.
bool is_trusted(const struct stat& status) {
  return S_ISREG(status.st_mode) && (status.st_uid == geteuid() || status.st_uid == 0) &&
         (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

std::vector<DiskStore::StoredFile> list(const std::string& folder, bool (*is_wanted)(std::string_view)) {
  std::vector<DiskStore::StoredFile> files;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder.c_str()), &closedir);
  if (!listing) return files;
  while (const dirent* item = readdir(listing.get())) {
    struct stat status {};
    if (!is_wanted(item->d_name) || fstatat(dirfd(listing.get()), item->d_name, &status, 0) != 0) continue;
    files.push_back(
        {item->d_name, status.st_size, status.st_mtim.tv_sec * kNanoseconds + status.st_mtim.tv_nsec});
  }
  return files;
}

std::string find_root() {
  if (std::string chosen = environment("FUSEMM_CACHE_DIR"); !chosen.empty()) {
    // A relative path must keep its meaning when the process changes its directory.
    const std::unique_ptr<char, decltype(&std::free)> here(getcwd(nullptr, 0), &std::free);
    return chosen.starts_with('/') || !here ? chosen : text("{}/{}", here.get(), chosen);
  }
  if (const std::string caches = environment("XDG_CACHE_HOME"); caches.starts_with('/'))
    return caches + "/fusemm";
  if (const std::string home = environment("HOME"); home.starts_with('/')) return home + "/.cache/fusemm";
  return {};
}

}  // namespace

const std::string& root() {
  static const auto* const path = new std::string(find_root());  // Other threads may outlive main().
  return *path;
}

void make_private_folder(const std::string& path) {
  for (std::size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    mkdir(path.substr(0, end).c_str(), S_IRWXU);
  }
}

std::string digest(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return text("{:016x}{:016x}", hash.high64, hash.low64);
}

DiskStore::DiskStore(std::string folder, std::int64_t max_bytes)
    : folder_(std::move(folder)), max_bytes_(max_bytes) {}

std::optional<std::string> DiskStore::load(const std::string& name, bool is_use) const {
  const std::string path = text("{}/{}", folder_, name);
  if (folder_.empty() || access(path.c_str(), F_OK) != 0) return std::nullopt;
  try {
    const File file(path, O_RDONLY | O_NONBLOCK);
    if (!is_trusted(file.status())) throw Error(text("another user may have written '{}'", path));
    const std::string whole = file.read();
    std::string bytes = whole.substr(whole.find('\n') + 1);
    if (!whole.starts_with(header(name, bytes))) throw Error(text("'{}' is damaged", path));
    if (is_use) futimens(file.descriptor(), nullptr);
    return bytes;
  } catch (const Error& error) {
    log_line(text("ignored a cache entry: {}", error.what()));
    return std::nullopt;
  }
}

std::optional<std::string> DiskStore::find(std::string_view key) const { return load(digest(key), true); }

std::optional<std::string> DiskStore::read(const StoredFile& entry) const { return load(entry.name, false); }

void DiskStore::store(std::string_view key, std::string_view bytes) const {
  try {
    store_all({{std::string(key), std::string(bytes)}});
  } catch (const Error& error) {
    log_line(text("could not store a cache entry: {}", error.what()));
  }
}

void DiskStore::store_all(const std::vector<std::pair<std::string, std::string>>& keys_and_bytes) const {
  if (folder_.empty()) throw Error("there is no cache folder: set FUSEMM_CACHE_DIR");
  make_private_folder(folder_);
  NewFiles files;
  for (const auto& [key, bytes] : keys_and_bytes) {
    const std::string name = digest(key);
    const std::string path = text("{}/{}", folder_, name);
    // What is there must not be written through, as a link or a pipe would be.
    if (struct stat status{}; lstat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
      unlink(path.c_str());
    }
    NewFile& file = files.add(path, S_IRUSR | S_IWUSR);
    file.write(header(name, bytes));
    file.write(bytes);
  }
  files.commit();
  trim();
}

void DiskStore::check_writable() const {
  try {
    store_all({});
    NewFile(folder_ + "/probe").write("fusemm");
  } catch (const InvalidArgument& error) {
    throw Error(text("{}: set FUSEMM_CACHE_DIR to a writable folder", error.what()));
  }
}

std::vector<DiskStore::StoredFile> DiskStore::entries() const {
  std::vector<StoredFile> found = list(folder_, is_entry);
  std::sort(found.begin(), found.end(),
            [](const StoredFile& a, const StoredFile& b) { return a.last_use < b.last_use; });
  return found;
}

void DiskStore::trim() const {
  const auto remove = [&](const StoredFile& file) { unlink(text("{}/{}", folder_, file.name).c_str()); };
  for (const StoredFile& draft : list(folder_, is_draft)) {
    if (draft.last_use / kNanoseconds < std::time(nullptr) - kAbandonedSeconds) remove(draft);
  }
  const std::vector<StoredFile> all = entries();
  std::int64_t total = 0;
  for (const StoredFile& entry : all) total += entry.bytes;
  for (auto oldest = all.begin(); total > max_bytes_; total -= oldest++->bytes) remove(*oldest);
}

void DiskStore::clear() const {
  for (const StoredFile& entry : entries()) {
    const std::string path = text("{}/{}", folder_, entry.name);
    if (unlink(path.c_str()) != 0 && errno != ENOENT) {
      throw Error(text("cannot remove '{}': {}", path, std::generic_category().message(errno)));
    }
  }
}

}  // namespace fusemm::cache
