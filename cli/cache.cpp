#include <algorithm>
#include <map>

#include "cache/store.hpp"
#include "commands.hpp"
#include "core/naming.hpp"
#include "output.hpp"
#include "overwriting.hpp"
#include "tune/records.hpp"

namespace fusemm::cli {

void list_cache() {
  const std::vector<cache::DiskStore::StoredFile> binaries = cache::binaries().entries();
  std::int64_t bytes = 0;
  for (const cache::DiskStore::StoredFile& entry : binaries) bytes += entry.bytes;
  const std::vector<tune::Record> records = tune::stored_records();
  print(text("folder: {}\ncompiled kernels: {}, in {:.1f} of at most {} MB\ntuning records: {}\n",
             cache::root(), binaries.size(), static_cast<double>(bytes) / (1 << 20),
             cache::binaries().max_bytes() >> 20, records.size()));
  for (const tune::Record& record : records) {
    print(text("\n{}\n  on {}, with {}\n  level {}, {} us: {}\n", printable(record.key.problem),
               printable(record.key.machine), printable(record.key.options), record.level,
               record.microseconds, tune::to_string(record.choices)));
  }
}

void export_cache(const std::string& path, bool force) {
  const std::vector<tune::Record> records = tune::stored_records();
  std::map<std::string, int> levels;
  for (const tune::Record& record : records) levels[to_string(record.key)] = record.level;
  const auto is_superseded = [&](const tune::Record& old) { return levels[to_string(old.key)] >= old.level; };
  const TextOutput output(path, force, {}, "records that this cache has too", [&](std::string_view old) {
    return std::ranges::all_of(tune::parse_records(old), is_superseded);
  });
  output.write(tune::export_records(records));
}

void import_cache(const std::vector<std::string>& paths) {
  std::vector<tune::Record> records;
  for (const std::string& path : paths) {
    const std::string bytes = read_file(path == "-" ? "/dev/stdin" : path);
    const std::vector<tune::Record> more = naming([&] { return text("cannot import '{}': ", path); },
                                                  [&] { return tune::parse_records(bytes); });
    records.insert(records.end(), more.begin(), more.end());
  }
  print(text("imported {} of {} records\n", tune::merge_records(records), records.size()));
}

void clear_cache(bool binaries, bool records) {
  if (binaries) cache::binaries().clear();
  if (records) tune::record_store().clear();
}

}  // namespace fusemm::cli
