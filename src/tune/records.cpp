#include "tune/records.hpp"

#include <limits>
#include <map>
#include <mutex>

#include "core/config_text.hpp"
#include "core/fork_safe_mutex.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "io/json.hpp"

namespace fusemm::tune {
namespace {

constexpr std::string_view kFormatName = "fusemm tuning";
constexpr int kFormatVersion = 1;

ForkSafeMutex own_records_mutex;

/// The records that this process has made, so that a problem is tuned once even where the disk is unusable.
std::map<std::string, Record>& own_records() {
  static auto* const records = new std::map<std::string, Record>;
  return *records;
}

int read_count(const nlohmann::json& record, const char* name, int least, int most) {
  const std::int64_t count = io::integer_of(record.at(name));
  if (count < least || count > most)
    throw InvalidArgument(text("{} is {}, not {} to {}", name, count, least, most));
  return static_cast<int>(count);
}

Record to_record(const nlohmann::json& json) {
  Record record{.key = {json.at("machine"), json.at("problem"), json.at("options")},
                .level = read_count(json, "level", 1, 3),
                .microseconds = json.at("microseconds"),
                .untuned_microseconds = json.at("untuned_microseconds"),
                .timed = read_count(json, "timed", 0, std::numeric_limits<int>::max()),
                .skipped = json.at("skipped").get<std::vector<std::string>>()};
  for (const auto& config : json.at("configs").get<std::vector<std::string>>())
    record.choices.push_back(parse_config(config));
  if (record.choices.empty()) throw InvalidArgument("configs is empty");
  return record;
}

std::vector<Record> to_records(const nlohmann::json& document) {
  if (const std::string format = document.at("format"); format != kFormatName) {
    throw InvalidArgument(text("its format is '{}', not '{}'", printable(format), kFormatName));
  }
  if (const std::int64_t version = io::integer_of(document.at("version")); version != kFormatVersion) {
    throw InvalidArgument(
        text("its version is {}, but this release reads version {}", version, kFormatVersion));
  }
  std::vector<Record> records;
  for (const auto& item : document.at("records").get<nlohmann::json::array_t>()) {
    try {
      records.push_back(io::with_json_errors([&] { return to_record(item); }));
    } catch (const InvalidArgument& error) {
      throw InvalidArgument(text("in record {}, {}", records.size() + 1, printable(error.what())));
    }
  }
  return records;
}

std::optional<Record> parse_entry(const std::optional<std::string>& bytes) {
  if (!bytes) return std::nullopt;
  try {
    std::vector<Record> records = parse_records(*bytes);
    if (records.size() == 1) return std::move(records[0]);
  } catch (const InvalidArgument& error) {
    log_line(text("ignored a tuning record: {}", error.what()));
  }
  return std::nullopt;
}

}  // namespace

std::string to_string(const Choices& choices) {
  return join(choices, "; ",
              [](const Config& config) { return config == Config{} ? "default" : to_string(config); });
}

std::string to_string(const RecordKey& key) {
  return text("{} | {} | {}", key.problem, key.options, key.machine);
}

nlohmann::ordered_json to_json(const Record& record) {
  std::vector<std::string> configs;
  for (const Config& config : record.choices) configs.emplace_back(to_string(config));
  return {{"machine", record.key.machine},
          {"problem", record.key.problem},
          {"options", record.key.options},
          {"level", record.level},
          {"configs", configs},
          {"microseconds", record.microseconds},
          {"untuned_microseconds", record.untuned_microseconds},
          {"timed", record.timed},
          {"skipped", record.skipped}};
}

std::string export_records(const std::vector<Record>& records) {
  nlohmann::ordered_json::array_t items;
  for (const Record& record : records) items.push_back(to_json(record));
  const nlohmann::ordered_json document = {
      {"format", kFormatName}, {"version", kFormatVersion}, {"records", items}};
  return io::with_json_errors([&] { return document.dump(2) + "\n"; });
}

std::vector<Record> parse_records(std::string_view exported) {
  return io::with_json_errors([&] { return to_records(io::parse_json(exported)); });
}

// Records are small and costly to make, so none is ever dropped.
const cache::DiskStore& record_store() {
  static const auto* const store = new cache::DiskStore(
      cache::root().empty() ? "" : cache::root() + "/tuning", std::numeric_limits<std::int64_t>::max());
  return *store;
}

std::optional<Record> find_record(const RecordKey& key) {
  const std::string name = to_string(key);
  std::optional<Record> stored = parse_entry(record_store().find(name));
  const std::lock_guard lock(own_records_mutex);
  const auto own = own_records().find(name);
  if (own == own_records().end() || (stored && stored->level >= own->second.level)) return stored;
  return own->second;
}

void save_record(const Record& record) {
  record_store().store(to_string(record.key), export_records({record}));
  const std::lock_guard lock(own_records_mutex);
  own_records()[to_string(record.key)] = record;
}

std::vector<Record> stored_records() {
  std::map<std::string, Record> sorted;
  for (const cache::DiskStore::StoredFile& entry : record_store().entries()) {
    if (const auto record = parse_entry(record_store().read(entry))) sorted[to_string(record->key)] = *record;
  }
  std::vector<Record> records;
  records.reserve(sorted.size());
  for (auto& named : sorted) records.push_back(std::move(named.second));
  return records;
}

int merge_records(const std::vector<Record>& records) {
  std::map<std::string, Record> best;
  for (const Record& record : records) {
    Record& kept = best.try_emplace(to_string(record.key), record).first->second;
    if (record.level >= kept.level) kept = record;
  }
  std::vector<std::pair<std::string, std::string>> entries;
  for (const auto& [name, record] : best) {
    const std::optional<Record> stored = parse_entry(record_store().find(name));
    if (!stored || record.level >= stored->level) entries.emplace_back(name, export_records({record}));
  }
  record_store().store_all(entries);
  return static_cast<int>(entries.size());
}

}  // namespace fusemm::tune
