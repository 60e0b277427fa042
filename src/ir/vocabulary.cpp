#include "ir/vocabulary.hpp"

#include <map>

#include "core/text.hpp"
#include "core/words.hpp"
#include "fusemm/error.hpp"
#include "ir/builtins/table.hpp"

namespace fusemm::ir {
namespace {

const std::map<std::string_view, const Builtin*>& builtins_by_name() {
  static const auto kIndex = [] {
    std::map<std::string_view, const Builtin*> index;
    for (const Builtins table : {source_builtins(), product_builtins(), arithmetic_builtins(),
                                 function_builtins(), reduction_builtins(), norm_builtins(), loss_builtins(),
                                 indexing_builtins(), layout_builtins(), arrangement_builtins()}) {
      for (const Builtin& builtin : table) {
        for (const std::string_view name : split(builtin.names, " ")) index.emplace(name, &builtin);
      }
    }
    return index;
  }();
  return kIndex;
}

}  // namespace

Outcome call(std::string_view name, const std::vector<Term>& positional, const Keywords& keywords) {
  if (!is_known(name)) throw Unsupported(text("'{}' is not in fusemm's language", name));
  const Builtin& builtin = *builtins_by_name().at(name);
  return builtin.build(BoundArguments(name, builtin.parameters, positional, keywords));
}

bool is_known(std::string_view name) { return builtins_by_name().contains(name); }

std::vector<std::string_view> known_names() {
  std::vector<std::string_view> names;
  for (const auto& entry : builtins_by_name()) names.push_back(entry.first);
  return names;
}

}  // namespace fusemm::ir
