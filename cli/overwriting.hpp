// Which existing files a command may replace.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "commands.hpp"

namespace fusemm::cli {

/// Says what replacing a file that is not empty would lose, as in "holds tensor 'w'". Empty: nothing.
using LossFinder = std::function<std::string()>;

/// The files that a call reads for its program and its options.
std::vector<std::string> files_read_by(const ProgramRequest& request);

/// Throws InvalidArgument if the file cannot be written. Unless forced, it also does if the file is one of
/// the inputs under any name, is read-only, or holds something that would be lost.
void check_output(const std::string& path, bool force, const std::vector<std::string>& inputs,
                  const LossFinder& find_loss);

/// A file for a command's text, or "-" for standard output. An empty path asks for nothing.
class TextOutput {
 public:
  /// Whether these contents are an earlier output of the same kind. It may throw InvalidArgument for no.
  using Recognizer = std::function<bool(std::string_view contents)>;

  /// Checks at once, so that nobody waits for a result that cannot be kept. `kind` is as in "a plan's
  /// picture".
  TextOutput(std::string path, bool force, std::vector<std::string> inputs, std::string kind,
             Recognizer is_earlier);

  /// Whole or not at all.
  void write(std::string_view contents) const;

 private:
  void check() const;

  std::string path_;
  bool force_;
  std::vector<std::string> inputs_;
  std::string kind_;
  Recognizer is_earlier_;
};

}  // namespace fusemm::cli
