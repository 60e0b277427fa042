#include "commands.hpp"
#include "core/words.hpp"
#include "fusemm/tiling.hpp"
#include "io/json.hpp"
#include "output.hpp"
#include "overwriting.hpp"

namespace fusemm::cli {

void show_tiling(const TileRequest& request) {
  const TextOutput output(request.json, request.force, {}, "a tiling's own fields", [](std::string_view old) {
    return io::parse_json(old).size() == io::parse_json(to_json(parse_tiling(old))).size();
  });
  const auto [m, n, k] = request.sizes;
  TilingOptions options = request.options;
  options.dtype = parse_dtype(request.dtype);
  if (!request.base.empty()) {
    const std::vector<std::string_view> sides = split(request.base, "x");
    options.base_shape.emplace();
    for (std::size_t axis = 0; axis < 3; ++axis) {
      const std::optional<std::int64_t> side =
          sides.size() == 3 ? to_number<std::int64_t>(sides[axis]) : std::nullopt;
      if (!side)
        throw InvalidArgument(text("--base is '{}': it must be 3 numbers joined by x", request.base));
      (*options.base_shape)[axis] = *side;
    }
  }
  const Tiling found = tiling(m, n, k, request.platform, options);
  if (request.json.empty()) return print(to_string(found) + "\n");
  output.write(to_json(found) + "\n");
}

}  // namespace fusemm::cli
