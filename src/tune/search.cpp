#include "tune/search.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <exception>
#include <new>
#include <thread>

#include "core/interrupt.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"
#include "tune/copies.hpp"
#include "tune/progress.hpp"
#include "tune/race.hpp"
#include "tune/run_off.hpp"
#include "tune/scratch.hpp"

namespace fusemm::tune {
namespace {

constexpr std::array<double, 3> kSecondsAtLevel = {0.4, 1, 3};

struct Trial {
  Choices choices;
  std::shared_ptr<const target::Kernel> kernel;
  std::exception_ptr failure;
};

template <class Work>
void attempt(Trial& candidate, Work work) {
  try {
    stop_if_interrupted();
    work();
  } catch (const Interrupted&) {
    throw;
  } catch (const std::exception&) {
    candidate.failure = std::current_exception();
  }
}

double to_microseconds(double seconds) { return std::round(seconds * 1e8) / 100; }

class Search {
 public:
  Search(Rig& rig, const lower::Problem& problem, const target::Arguments& arguments)
      : rig_(rig), results_(rig, problem, arguments.tensors), arguments_(arguments) {
    arguments_.results = results_.addresses();
    arguments_.is_trial = true;
  }

  void plan(const Planner& planner, const lower::Problem& problem, const Options& options) {
    for (const Choices& choices : planner.candidates(problem, options)) {
      stop_if_interrupted();
      try {
        candidates_.push_back({choices, planner.make_kernel(problem, options, choices)});
      } catch (const Unsupported& error) {
        if (candidates_.empty()) throw;
        log_line(text("  does not fit: {}: {}", to_string(choices), error.what()));
      }
    }
  }

  void compile() {
    const std::size_t count = candidates_.size();
    run_side_by_side(
        count, std::max(std::thread::hardware_concurrency(), 1U),
        [&](std::size_t index) {
          attempt(candidates_[index], [&] { candidates_[index].kernel->compile(false); });
        },
        [&](std::size_t done) {
          progress_.show("compiling", static_cast<double>(done), static_cast<double>(count));
        });
    drop_failures();
  }

  void check() {
    ScratchResults::Sample trusted;
    for (std::size_t index = 0; index < candidates_.size(); ++index) {
      attempt(candidates_[index], [&] {
        ScratchResults::Sample found = run_once(*candidates_[index].kernel);
        if (index == 0) return trusted.swap(found);
        if (const auto difference = results_.difference(trusted, found)) throw LaunchError(*difference);
      });
      if (candidates_[0].failure) break;
      progress_.show("checking", static_cast<double>(index + 1), static_cast<double>(candidates_.size()));
    }
    drop_failures();
  }

  Tuned choose(int level, const InputCopies& inputs) {
    std::vector<std::function<void()>> runs;
    runs.reserve(candidates_.size());
    for (const Trial& candidate : candidates_)
      runs.push_back(run_over(rig_, *candidate.kernel, arguments_, inputs.sets));
    const std::vector<double> heats =
        race(rig_, runs, runs.size() > 1 ? kSecondsAtLevel.at(level - 1) : 0, &progress_);
    std::vector<Entrant> entrants;
    for (std::size_t index = 0; index < runs.size(); ++index)
      entrants.push_back({runs[index], heats[index], first_with_tiles_of(candidates_[index])});
    auto [winner, seconds] = run_off(rig_, entrants, &progress_);
    const auto sets = static_cast<double>(inputs.sets.size());
    for (std::size_t index = 0; index < seconds.size(); ++index) {
      const bool ran_again = seconds[index] != heats[index];
      seconds[index] /= sets;
      log_line(text("  {:10.2f} us  {}{}", heats[index] / sets * 1e6, to_string(candidates_[index].choices),
                    ran_again ? text(", and {:.2f} us in long turns", seconds[index] * 1e6) : ""));
    }
    return {candidates_[winner].kernel,
            {.level = level,
             .choices = candidates_[winner].choices,
             .microseconds = to_microseconds(seconds[winner]),
             .untuned_microseconds = to_microseconds(seconds[0]),
             .timed = static_cast<int>(seconds.size()),
             .skipped = skipped_}};
  }

 private:
  [[nodiscard]] std::size_t first_with_tiles_of(const Trial& candidate) const {
    const auto is_alike = [&](const Trial& other) {
      return std::ranges::equal(other.choices, candidate.choices, {}, &Config::tile, &Config::tile);
    };
    return std::ranges::find_if(candidates_, is_alike) - candidates_.begin();
  }

  ScratchResults::Sample run_once(const target::Kernel& kernel) {
    if (kernel.workspace_bytes() > workspace_bytes_) {
      workspace_ = rig_.allocate(kernel.workspace_bytes());
      workspace_bytes_ = kernel.workspace_bytes();
    }
    arguments_.workspace = workspace_.get();
    results_.poison();
    kernel.run(arguments_);
    return results_.sample();
  }

  /// Without the first candidate there is nothing to trust.
  void drop_failures() {
    if (candidates_[0].failure) std::rethrow_exception(candidates_[0].failure);
    for (const Trial& candidate : candidates_) {
      try {
        if (candidate.failure) std::rethrow_exception(candidate.failure);
      } catch (const std::exception& error) {
        const std::string_view reason = error.what();
        skipped_.push_back(
            text("{}: {}", to_string(candidate.choices), printable(reason.substr(0, reason.find('\n')))));
        log_line(text("  skipped {}: {}", to_string(candidate.choices), reason));
      }
    }
    std::erase_if(candidates_, [](const Trial& candidate) { return candidate.failure != nullptr; });
  }

  Rig& rig_;
  ScratchResults results_;
  target::Arguments arguments_;
  std::shared_ptr<void> workspace_;
  std::size_t workspace_bytes_ = 0;
  std::vector<Trial> candidates_;
  std::vector<std::string> skipped_;
  Progress progress_;
};

}  // namespace

Tuned search(const Planner& planner, Rig& rig, const lower::Problem& problem, const Options& options,
             const target::Arguments& arguments) {
  Search state(rig, problem, arguments);
  state.plan(planner, problem, options);
  state.compile();
  state.check();
  return state.choose(options.level, copy_inputs(rig, problem, arguments.tensors));
}

}  // namespace fusemm::tune
