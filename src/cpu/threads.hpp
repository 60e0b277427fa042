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

using TaskFunction = void (*)(const void* context, std::int64_t task, int thread);
void run_in_parallel(int threads, std::int64_t tasks, TaskFunction function, const void* context);

/// Calls body(task, thread) once for each task, in any order, with thread < threads. It must not throw.
/// Every thread rounds, and flushes subnormal numbers, as the caller does.
template <class Body>
void for_each_task(int threads, std::int64_t tasks, const Body& body) {
  if (threads == 1 || tasks == 1) {
    for (std::int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  const auto call = [](const void* context, std::int64_t task, int thread) {
    (*static_cast<const Body*>(context))(task, thread);
  };
  run_in_parallel(threads, tasks, call, &body);
}

}  // namespace fusemm::cpu
