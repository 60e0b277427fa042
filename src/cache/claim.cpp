#include "cache/claim.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "cache/store.hpp"
#include "core/interrupt.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cache {
namespace {

constexpr int kPollMicroseconds = 5'000;
/// Two minutes. The owner may have been stopped, in a debugger or by its shell.
constexpr int kMostPolls = 24'000;

/// Such a lock belongs to the open file, so threads exclude each other too. A length of 0 means all bytes.
bool set_lock(const File& file, short type, off_t start, off_t length) {
  struct flock range = {.l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = length};
  return fcntl(file.descriptor(), F_OFD_SETLK, &range) == 0;
}

}  // namespace

// Each key stands for one byte of an empty file.
Claim::Claim(std::string_view key) {
  if (root().empty()) return;
  try {
    make_private_folder(root());
    file_.emplace(root() + "/claims", O_RDWR | O_CREAT | O_NOFOLLOW | O_NONBLOCK, S_IRUSR | S_IWUSR);
  } catch (const Error& error) {
    log_line(text("could not claim a cache entry: {}", error.what()));
    return;
  }
  const off_t byte = std::stol(digest(key).substr(0, 7), nullptr, 16);
  for (int poll = 0; poll < kMostPolls && !set_lock(*file_, F_WRLCK, byte, 1); ++poll) {
    if (errno != EAGAIN && errno != EACCES) return;
    if (poll == 0) log_line("waiting for another thread or process that is making the same cache entry");
    stop_if_interrupted();
    usleep(kPollMicroseconds);
  }
}

// Closing is not enough, since a child that was forked meanwhile shares the open file.
Claim::~Claim() {
  if (file_) set_lock(*file_, F_UNLCK, 0, 0);
}

}  // namespace fusemm::cache
