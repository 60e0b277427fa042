// Writing files whole or not at all. Every failure is an InvalidArgument that names the file and the cause.
#pragma once

#include <sys/stat.h>

#include <deque>
#include <string>
#include <string_view>

namespace fusemm {

/// A file that appears under its name whole, on commit(), or not at all. Until then it is a nameless draft,
/// which vanishes with the process. Without O_TMPFILE, as on NFS, the draft is a hidden file.
class NewFile {
 public:
  /// What the name of a draft begins with, if it has one.
  static constexpr std::string_view kDraftPrefix = ".fusemm-draft-";

  explicit NewFile(const std::string& path, mode_t mode = 0666);
  ~NewFile();
  NewFile(const NewFile&) = delete;
  NewFile& operator=(const NewFile&) = delete;

  void write(std::string_view bytes);
  /// Waits for the disk, so that a late failure shows now and a power cut cannot leave half a file.
  void flush();
  /// Ends the writing and frees the descriptor, for which the draft needs a name.
  void close();
  void commit();

 private:
  [[nodiscard]] bool link_as(const std::string& name) const;

  std::string path_;
  std::string draft_;  ///< Its name, if it has one. A device or pipe has no draft: it is written directly.
  bool is_nameless_ = false;
  int descriptor_ = -1;
};

/// Any number of files, none of which is replaced until all are written.
class NewFiles {
 public:
  /// The one before it must be fully written.
  NewFile& add(const std::string& path, mode_t mode = 0666);
  void commit();

 private:
  std::deque<NewFile> files_;
};

void write_file(const std::string& path, std::string_view bytes);

/// Has the signals that end a process first remove the drafts that have names. It is for a main() to call.
void remove_drafts_on_signals();

}  // namespace fusemm
