#include "core/interrupt.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <future>
#include <system_error>
#include <vector>

#include "core/log.hpp"
#include "core/text.hpp"
#include "fusemm/error.hpp"

namespace fusemm {
namespace {

/// A check may be slow: Python's waits for the interpreter's lock.
constexpr std::chrono::milliseconds kCheckPeriod(20);

std::atomic<InterruptCheck> interrupt_check = nullptr;

/// On a thread of run_side_by_side, this stands in for the check.
thread_local const std::atomic<bool>* stop_request = nullptr;

}  // namespace

bool is_interrupted() {
  if (stop_request != nullptr) return *stop_request;
  const InterruptCheck check = interrupt_check;
  if (check == nullptr) return false;
  thread_local std::chrono::steady_clock::time_point next_check;
  if (std::chrono::steady_clock::now() < next_check) return false;
  if (check() != 0) return true;
  next_check = std::chrono::steady_clock::now() + kCheckPeriod;
  return false;
}

void set_interrupt_check(InterruptCheck check) { interrupt_check = check; }

void stop_if_interrupted() {
  if (is_interrupted()) throw Interrupted("the call was interrupted");
}

void run_side_by_side(std::size_t count, std::size_t threads, const std::function<void(std::size_t)>& task,
                      const std::function<void(std::size_t)>& report) {
  std::atomic<std::size_t> next = 0;
  std::atomic<std::size_t> done = 0;
  std::atomic<bool> must_stop = false;
  const auto take_tasks = [&] {
    for (std::size_t index = next++; index < count; index = next++) {
      try {
        stop_if_interrupted();
        task(index);
      } catch (...) {
        next = count;
        throw;
      }
      ++done;
    }
  };

  // Each of these waits for its thread when it is destroyed.
  std::vector<std::future<void>> helpers;
  try {
    while (count > 1 && helpers.size() < std::min(count, threads)) {
      helpers.push_back(std::async(std::launch::async, [&] {
        stop_request = &must_stop;
        take_tasks();
      }));
    }
  } catch (const std::system_error& error) {
    log_line(text("working on fewer threads: {}", error.what()));
  }
  if (helpers.empty()) return take_tasks();

  try {
    for (std::future<void>& helper : helpers) {
      while (helper.wait_for(kCheckPeriod) != std::future_status::ready) {
        stop_if_interrupted();
        if (report) report(done);
      }
      helper.get();
    }
  } catch (...) {
    must_stop = true;
    throw;
  }
}

}  // namespace fusemm
