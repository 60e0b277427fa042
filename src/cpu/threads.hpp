// OpenMP, and the limits on it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace fusemm::cpu {

/// For its lifetime, the calling thread uses at most so many threads. 0 is no limit.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads);
  ~ThreadLimit();
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;

 private:
  int outer_;
};

/// The least of that limit, OpenMP's setting, the cores in the affinity mask and the container's quota.
int usable_threads();

/// The cores' worth of time, rounded up, that this process's control groups allow. `root` precedes all paths.
std::optional<int> quota_cores(const std::string& root = "");

using TaskFunction = void (*)(const void* context, std::int64_t task, int thread, bool is_first);
void run_in_parallel(int threads, std::int64_t tasks, TaskFunction function, const void* context);

/// Calls body(task, thread) once for each task, in any order, with thread < threads, and start(thread) before
/// a thread's first. They must not throw. Every thread rounds, and flushes subnormal numbers, as the caller
/// does.
template <class Start, class Body>
void for_each_task(int threads, std::int64_t tasks, const Start& start, const Body& body) {
  const auto run = [start, body](std::int64_t task, int thread, bool is_first) {
    if (is_first) start(thread);
    body(task, thread);
  };
  if (threads == 1 || tasks == 1) {
    for (std::int64_t task = 0; task < tasks; ++task) run(task, 0, task == 0);
    return;
  }
  const auto call = [](const void* context, std::int64_t task, int thread, bool is_first) {
    (*static_cast<decltype(&run)>(context))(task, thread, is_first);
  };
  run_in_parallel(threads, tasks, call, &run);
}

template <class Body>
void for_each_task(int threads, std::int64_t tasks, const Body& body) {
  for_each_task(
      threads, tasks, [](int /*thread*/) {}, body);
}

}  // namespace fusemm::cpu
