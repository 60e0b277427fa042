// Tuning results: kept on disk, and carried between machines as JSON.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/store.hpp"
#include "tune/key.hpp"
#include "tune/rig.hpp"

namespace fusemm::tune {

struct Record {
  RecordKey key;
  int level = 1;
  Choices choices;
  double microseconds = 0;
  double untuned_microseconds = 0;   ///< Of the cost model's choice.
  int timed = 0;                     ///< How many candidates.
  std::vector<std::string> skipped;  ///< The candidates that failed, each with its reason.
};

std::string to_string(const Choices& choices);
/// All of the key, as one text.
std::string to_string(const RecordKey& key);
nlohmann::ordered_json to_json(const Record& record);

std::string export_records(const std::vector<Record>& records);
/// Throws an InvalidArgument that says what is wrong, and in which record.
std::vector<Record> parse_records(std::string_view exported);

const cache::DiskStore& record_store();

/// On disk or, failing that, among those that this process has made.
std::optional<Record> find_record(const RecordKey& key);
void save_record(const Record& record);
/// Those on disk, in the order of their keys.
std::vector<Record> stored_records();

/// Of two records with one key, the one of the higher level stays, or else the later one. Returns how many
/// were stored. Throws Error, having changed nothing, if the cache cannot take them all.
int merge_records(const std::vector<Record>& records);

}  // namespace fusemm::tune
