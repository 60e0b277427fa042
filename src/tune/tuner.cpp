#include "tune/tuner.hpp"

#include <pthread.h>

#include <algorithm>
#include <mutex>
#include <new>
#include <utility>

#include "cache/claim.hpp"
#include "core/config_fields.hpp"
#include "core/counters.hpp"
#include "core/interrupt.hpp"
#include "core/log.hpp"
#include "core/stopwatch.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm::tune {
namespace {

/// Two searches at once would spoil each other's times. It guards no data, so a forked child takes a new one.
/// It is recursive because an interrupt check may run the user's code, which may tune.
std::recursive_mutex search_mutex;
[[maybe_unused]] const int kRenewsSearchMutex =
    pthread_atfork(nullptr, nullptr, [] { new (&search_mutex) std::recursive_mutex; });

}  // namespace

bool is_tunable(const lower::Pipeline& pipeline, const Options& options) {
  const bool is_free = options.strategy == Strategy::automatic || options.strategy == Strategy::autotune;
  return is_free && options.backend != Backend::model && options.platform.empty() &&
         std::any_of(pipeline.steps.begin(), pipeline.steps.end(),
                     [](const lower::Step& step) { return step.product.has_value(); });
}

Tuner::Tuner(lower::Problem problem, Options options, Device device, cuda::Partition partition,
             const lower::Pipeline& pipeline)
    : problem_(std::move(problem)),
      options_(std::move(options)),
      device_(device),
      planner_(planner_for(device, partition)) {
  for (const lower::Pipeline& each : lower::lowerings(problem_, planner_->capabilities(options_))) {
    const auto key = [&](Sizes sizes) {
      return RecordKey{planner_->machine(), describe_problem(problem_, each, sizes),
                       describe_options(options_)};
    };
    lowerings_.insert(each.omitted == pipeline.omitted ? lowerings_.begin() : lowerings_.end(),
                      {each.omitted, key(Sizes::bucketed), key(Sizes::exact)});
  }
  problem_.omitted = pipeline.omitted;
}

std::optional<Tuned> Tuner::look_up(const Lowering& lowering, const RecordKey*& key) const {
  for (const RecordKey* each : {&lowering.bucket_key, &lowering.exact_key}) {
    key = each;
    std::optional<Record> record = find_record(*key);
    if (!record) break;
    try {
      // A record may have been edited by hand, and the options' pins must still hold.
      for (Config& config : record->choices) config = overridden(config, options_.config);
      lower::Problem pinned = problem_;
      pinned.omitted = lowering.omitted;
      Tuned tuned{planner_->make_kernel(pinned, options_, record->choices), std::move(*record)};
      log_line(text("found {} for {}", to_string(tuned.record.choices), to_string(*key)));
      return tuned;
    } catch (const Error& error) {
      log_line(text("the record for {} does not fit: {}", to_string(*key), error.what()));
    }
  }
  return std::nullopt;
}

std::optional<Tuned> Tuner::find() const {
  const RecordKey* key = nullptr;
  for (const Lowering& lowering : lowerings_) {
    if (std::optional<Tuned> found = look_up(lowering, key)) return found;
  }
  return std::nullopt;
}

std::optional<Tuned> Tuner::tune(const target::Arguments& arguments) const {
  const cache::Claim claim(to_string(lowerings_.front().bucket_key));
  const auto lock = lock_unless_interrupted(search_mutex);
  const RecordKey* key = nullptr;
  std::optional<Tuned> found = look_up(lowerings_.front(), key);
  if (found && found->record.level >= options_.level) return found;

  log_line(text("tuning at level {}, since there is {}: {}", options_.level,
                found ? text("only a record of level {}", found->record.level) : "no record",
                to_string(*key)));
  const Stopwatch stopwatch;
  // The call itself still needs its arguments, so no trial may keep temporaries in a spent one.
  lower::Problem trial = problem_;
  bool spends = false;
  for (lower::Layout& argument : trial.arguments) spends |= std::exchange(argument.is_spent, false);
  try {
    found = search(*planner_, *rig_for(device_, arguments.stream), trial, options_, arguments);
    if (spends) found->kernel = planner_->make_kernel(problem_, options_, found->record.choices);
  } catch (const std::bad_alloc&) {
    log_line("not tuned: there is no room for scratch results");
    return found;
  }
  found->record.key = *key;
  save_record(found->record);
  ++counters.tunings;
  log_line(text("tuned in {:.2f} s: {}", stopwatch.seconds(), to_string(found->record.choices)));
  return found;
}

std::string describe(const Record& record) {
  std::string lines = text("tuned at level {}: {} us, the best of {}; the cost model's choice took {} us\n",
                           record.level, record.microseconds, record.timed, record.untuned_microseconds);
  for (const std::string& reason : record.skipped) lines += text("  skipped: {}\n", reason);
  return lines;
}

}  // namespace fusemm::tune
