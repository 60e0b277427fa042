#include "core/new_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <random>
#include <utility>

#include "core/files.hpp"
#include "core/text.hpp"

namespace fusemm {
namespace {

/// A signal handler walks these, so the list only grows.
struct DraftName {
  std::string path;
  const DraftName* next;
};
std::atomic<const DraftName*> draft_names = nullptr;
std::atomic<bool> lists_drafts = false;

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/') + 1) + "."; }

/// Random, since containers that share a folder may have the same process ids.
std::string name_a_draft(const std::string& path) {
  std::random_device random;
  std::string name = text("{}/{}{:08x}{:08x}", folder_of(path), NewFile::kDraftPrefix, random(), random());
  if (lists_drafts) {
    auto* const listed = new DraftName{name, draft_names};
    while (!draft_names.compare_exchange_weak(listed->next, listed)) continue;
  }
  return name;
}

void remove_drafts_and_end(int number) {
  for (const DraftName* name = draft_names; name != nullptr; name = name->next) unlink(name->path.c_str());
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

NewFile::NewFile(const std::string& path, mode_t mode) : path_(path) {
  struct stat found {};
  const bool exists = stat(path.c_str(), &found) == 0;
  if (exists && !S_ISREG(found.st_mode)) {
    descriptor_ = open(path.c_str(), O_WRONLY | O_CLOEXEC);
  } else {
    path_ = resolve_path(path);
    if (exists) mode &= found.st_mode;
    // A nameless file gets its name through /proc.
    if (access("/proc/self/fd", F_OK) == 0) {
      descriptor_ = open(folder_of(path_).c_str(), O_WRONLY | O_TMPFILE | O_CLOEXEC, mode);
    }
    is_nameless_ = descriptor_ >= 0;
    if (!is_nameless_) {
      draft_ = name_a_draft(path_);
      descriptor_ = open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    }
  }
  if (descriptor_ < 0) fail_to("write", path);
}

NewFile::~NewFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!draft_.empty()) unlink(draft_.c_str());
}

void NewFile::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail_to("write", path_);
    if (count > 0) bytes.remove_prefix(count);
  }
}

void NewFile::flush() {
  const bool is_draft = is_nameless_ || !draft_.empty();
  if (is_draft && fsync(descriptor_) != 0 && errno != EINVAL) fail_to("write", path_);
}

bool NewFile::link_as(const std::string& name) const {
  const std::string self = text("/proc/self/fd/{}", descriptor_);
  return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
}

void NewFile::close() {
  if (std::exchange(is_nameless_, false)) {
    draft_ = name_a_draft(path_);
    if (!link_as(draft_)) fail_to("write", path_);
  }
  if (descriptor_ >= 0 && ::close(std::exchange(descriptor_, -1)) != 0) fail_to("write", path_);
}

void NewFile::commit() {
  // A link cannot replace a file. Only a rename can, so then the draft has a name for that instant.
  if (is_nameless_ && link_as(path_)) is_nameless_ = false;
  close();
  if (!draft_.empty() && std::rename(draft_.c_str(), path_.c_str()) != 0) fail_to("write", path_);
  draft_.clear();
}

NewFile& NewFiles::add(const std::string& path, mode_t mode) {
  constexpr std::size_t kMostOpen = 128;  // Well under a process's usual limit.
  if (files_.size() >= kMostOpen) files_.back().close();
  return files_.emplace_back(path, mode);
}

void NewFiles::commit() {
  for (NewFile& file : files_) file.commit();
}

void write_file(const std::string& path, std::string_view bytes) {
  NewFile file(path);
  file.write(bytes);
  file.flush();
  file.commit();
}

void remove_drafts_on_signals() {
  lists_drafts = true;
  for (const int number : {SIGHUP, SIGINT, SIGQUIT, SIGPIPE, SIGTERM, SIGXCPU, SIGXFSZ}) {
    // One that is ignored, as under nohup, stays so.
    if (std::signal(number, remove_drafts_and_end) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

}  // namespace fusemm
