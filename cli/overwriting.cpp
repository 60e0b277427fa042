#include "overwriting.hpp"

#include <fcntl.h>

#include <utility>

#include "core/files.hpp"
#include "core/new_file.hpp"
#include "output.hpp"

namespace fusemm::cli {
namespace {

std::string find_any_loss(const struct stat& output, const std::vector<std::string>& inputs,
                          const LossFinder& find_loss) {
  for (const std::string& path : inputs) {
    struct stat input {};
    if (stat(path.c_str(), &input) == 0 && input.st_dev == output.st_dev && input.st_ino == output.st_ino) {
      return text("is also an input, '{}', and would lose its values", path);
    }
  }
  if ((output.st_mode & S_IWUSR) == 0) return "is read-only";
  return output.st_size == 0 ? "" : find_loss();
}

}  // namespace

std::vector<std::string> files_read_by(const ProgramRequest& request) {
  std::vector<std::string> paths;
  if (request.program.starts_with('@')) paths.push_back(request.program.substr(1));
  for (const auto& [name, value] : request.options) {
    if (name == "config" && value.starts_with('@')) paths.push_back(value.substr(1));
  }
  return paths;
}

void check_output(const std::string& path, bool force, const std::vector<std::string>& inputs,
                  const LossFinder& find_loss) {
  struct stat found {};
  const bool exists = stat(path.c_str(), &found) == 0;
  // Opening and closing a pipe as a trial would give its reader an end of file.
  if (exists && (S_ISFIFO(found.st_mode) || S_ISCHR(found.st_mode))) return;
  const NewFile trial(path);
  if (!exists || force) return;
  const std::string loss = S_ISREG(found.st_mode) ? find_any_loss(found, inputs, find_loss) : "is a disk";
  if (loss.empty()) return;
  throw InvalidArgument(text("output '{}' {}: name another file, or give --force to replace it", path, loss));
}

TextOutput::TextOutput(std::string path, bool force, std::vector<std::string> inputs, std::string kind,
                       Recognizer is_earlier)
    : path_(std::move(path)),
      force_(force),
      inputs_(std::move(inputs)),
      kind_(std::move(kind)),
      is_earlier_(std::move(is_earlier)) {
  check();
}

void TextOutput::check() const {
  if (path_.empty() || path_ == "-") return;
  check_output(path_, force_, inputs_, [&] {
    constexpr std::int64_t kLongestOutput = 1 << 28;
    try {
      const File file(path_, O_RDONLY);
      if (file.size() <= kLongestOutput && is_earlier_(file.read())) return std::string();
    } catch (const InvalidArgument&) {
      // What cannot be read is not ours.
    }
    return text("holds something other than {}", kind_);
  });
}

void TextOutput::write(std::string_view contents) const {
  if (path_ == "-") return print(contents);
  check();  // The work may have taken long.
  write_file(path_, contents);
}

}  // namespace fusemm::cli
