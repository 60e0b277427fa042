// A tiling as JSON, under the vendor's field names.
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "fusemm/tiling.hpp"
#include "io/json.hpp"

namespace fusemm {
namespace {

/// Calls visit(the vendor's name, field) for each count. Ka and Kb are one field.
template <class Record, class Visit>
void for_each_count(Record& tiling, Visit visit) {
  const auto each = [&](std::initializer_list<const char*> names, auto& fields) {
    for (std::size_t i = 0; i < names.size(); ++i) visit(names.begin()[i], fields[i]);
  };
  visit("usedCoreNum", tiling.used_cores);
  each({"M", "N", "Ka"}, tiling.shape);
  visit("Kb", tiling.shape[2]);
  each({"singleCoreM", "singleCoreN", "singleCoreK"}, tiling.core_shape);
  each({"baseM", "baseN", "baseK"}, tiling.base_shape);
  each({"stepM", "stepN", "stepKa", "stepKb"}, tiling.steps);
  each({"depthA1", "depthB1"}, tiling.depths);
  each({"dbL0A", "dbL0B", "dbL0C"}, tiling.l0_buffers);
}

std::int64_t read_tiling_field(const nlohmann::json& record, const std::string& name) {
  return io::naming_json(text("tiling field {}: ", name), [&] { return io::integer_of(record.at(name)); });
}

bool read_tiling_flag(const nlohmann::json& record, const std::string& name) {
  const std::int64_t value = read_tiling_field(record, name);
  if (value != 0 && value != 1) {
    throw InvalidArgument(text("tiling field {} is {}: it must be 0 or 1", name, value));
  }
  return value == 1;
}

}  // namespace

std::string to_json(const Tiling& tiling) {
  nlohmann::ordered_json record;
  for_each_count(tiling, [&](const char* name, std::int64_t count) { record[name] = count; });
  record["iterateOrder"] = static_cast<int>(tiling.order);
  record["isBias"] = tiling.bias ? 1 : 0;
  return record.dump(2);
}

Tiling parse_tiling(std::string_view json) {
  const nlohmann::json record = io::parse_json(json);
  Tiling tiling;
  for_each_count(tiling,
                 [&](const char* name, std::int64_t& count) { count = read_tiling_field(record, name); });
  if (const std::int64_t ka = read_tiling_field(record, "Ka"); ka != tiling.shape[2]) {
    throw InvalidArgument(
        text("tiling fields Ka and Kb are {} and {}: they must be equal", ka, tiling.shape[2]));
  }
  tiling.order = read_tiling_flag(record, "iterateOrder") ? TilingOrder::n_first : TilingOrder::m_first;
  tiling.bias = read_tiling_flag(record, "isBias");
  return tiling;
}

}  // namespace fusemm
