#pragma once

#include <dlfcn.h>

#include <string>

#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cuda {

/// A shared library that stays loaded until the process ends.
class Library {
 public:
  explicit Library(const std::string& path, int scope = RTLD_LOCAL)
      : path_(path), handle_(dlopen(path.c_str(), RTLD_LAZY | scope)) {}

  [[nodiscard]] bool is_open() const { return handle_ != nullptr; }

  /// Converts to any function pointer.
  struct Symbol {
    void* address;

    template <class Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
  };

  /// Null if this version lacks it.
  [[nodiscard]] Symbol optional(const char* name) const { return {dlsym(handle_, name)}; }

  [[nodiscard]] Symbol operator[](const char* name) const {
    void* const address = dlsym(handle_, name);
    if (address == nullptr) {
      throw Unsupported(
          text("{} has no {}: fusemm needs CUDA 12.1 or later, in the driver and in NVRTC", path_, name));
    }
    return {address};
  }

  /// The file that a symbol came from.
  static std::string file_of(Symbol symbol) {
    Dl_info info{};
    return dladdr(symbol.address, &info) != 0 ? info.dli_fname : "";
  }

 private:
  std::string path_;
  void* handle_;
};

}  // namespace fusemm::cuda
