#include "namespaces.hpp"

#include <dlfcn.h>

#include <string>

#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::cli {
namespace {

/// Up to C++26, and GNU's.
constexpr std::string_view kKeywords =
    " alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t "
    "char32_t class co_await co_return co_yield compl concept const const_cast consteval constexpr "
    "constinit continue contract_assert decltype default delete do double dynamic_cast else enum explicit "
    "export extern false float for friend goto if inline int long mutable namespace new noexcept not "
    "not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires return "
    "short signed sizeof static static_assert static_cast struct switch template this thread_local throw "
    "true try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor "
    "xor_eq ";

constexpr std::string_view kMacros = " BUFSIZ EOF NULL WEOF errno linux unix ";

/// dlsym finds the C library's functions and variables. Its types have to be listed.
bool is_global(std::string_view name) {
  return name == "main" || name == "FILE" || name == "tm" || name == "timespec" || name.ends_with("_t") ||
         dlsym(RTLD_DEFAULT, std::string(name).c_str()) != nullptr;
}

/// Empty if nothing is wrong with this part of the name.
std::string_view objection_to(std::string_view part, bool is_outermost) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";
  if (part.empty() || part[0] <= '9' || part.find_first_not_of(kLetters) != std::string_view::npos) {
    return "is not a name in C++";
  }
  const auto is_among = [&](std::string_view words) { return words.find(text(" {} ", part)) != words.npos; };
  if (is_among(kKeywords)) return "is a keyword of C++";
  const bool has_reserved_start = part[0] == '_' && (is_outermost || (part >= "_A" && part < "_["));
  if (has_reserved_start || part.find("__") != std::string_view::npos || part == "std") {
    return "is reserved in C++";
  }
  if (is_among(kMacros)) return "is a macro of the compiler or of its standard headers";
  if (is_outermost && is_global(part)) return "is a global name of the C library, or reserved for one";
  return {};
}

}  // namespace

void check_namespace(std::string_view name) {
  for (std::size_t start = 0, end = 0; end != std::string_view::npos; start = end + 2) {
    end = name.find("::", start);
    const std::string_view part = name.substr(start, end - start);
    if (const std::string_view objection = objection_to(part, start == 0); !objection.empty()) {
      throw InvalidArgument(
          text("--namespace is '{}', but '{}' {}", printable(name), printable(part), objection));
    }
  }
}

}  // namespace fusemm::cli
