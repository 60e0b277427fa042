#pragma once

#include <string_view>
#include <vector>

#include "ir/builder.hpp"
#include "ir/parse.hpp"

namespace fusemm::test {

/// From the text form. `shapes` are those of the free names, in order of first use. `places`, `targets`,
/// `ends` and `seed` are int64.
inline ir::Graph graph_of(std::string_view source, const std::vector<Dims>& shapes,
                          DType dtype = DType::f32) {
  const ir::ParsedProgram program(source);
  ir::Builder builder;
  std::vector<ir::Term> arguments;
  arguments.reserve(shapes.size());
  for (const Dims& shape : shapes) {
    const std::string& name = program.argument_names().at(arguments.size());
    const bool is_int64 = name == "places" || name == "targets" || name == "ends" || name == "seed";
    arguments.emplace_back(builder.tensor(name, is_int64 ? DType::i64 : dtype, shape));
  }
  return builder.finish(program.evaluate(arguments));
}

}  // namespace fusemm::test
