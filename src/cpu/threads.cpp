#include "cpu/threads.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cfenv>
#include <fstream>
#include <utility>

#include "core/integers.hpp"
#include "cpu/patch.hpp"

namespace fusemm::cpu {
namespace {

// A forked child would wait for ever on libgomp's threads, which it does not inherit. This stops them first,
// and they start again when next needed. It is set up at load time since another library may start them.
[[maybe_unused]] const int fork_handler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

/// Reads version 2's file, or else version 1's two. No limit is "max" in the one and -1 in the other.
std::optional<int> quota_of_group(const std::string& folder) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::min<std::int64_t>(ceil_div(quota, period), 1 << 20));
}

/// Neighbouring tasks, which tend to read the same operands. One thread takes them from the front, the same
/// thread in every call, and others that have run out take them from the back.
class alignas(simd::kCacheLine) TaskQueue {
 public:
  void fill(Range tasks) {
    left_.store(tasks.count, std::memory_order_relaxed);
    front_.store(tasks.first, std::memory_order_relaxed);
    back_.store(tasks.end() - 1, std::memory_order_relaxed);
  }

  std::optional<std::int64_t> take(bool is_owner) {
    if (left_.load(std::memory_order_relaxed) <= 0 || left_-- <= 0) return std::nullopt;
    return is_owner ? front_++ : back_--;
  }

 private:
  std::atomic<std::int64_t> left_;
  std::atomic<std::int64_t> front_;
  std::atomic<std::int64_t> back_;
};

/// Beyond this many, threads share queues.
constexpr int kMostQueues = 64;

thread_local int thread_limit = 0;

int allowed_threads() {
  const int setting = omp_get_max_threads();
  return thread_limit > 0 ? std::min(thread_limit, setting) : setting;
}

/// The rounding mode and the flush-to-zero flags: MXCSR on x86, and FPCR on Arm.
femode_t arithmetic_mode() {
  femode_t mode{};
  fegetmode(&mode);
  return mode;
}

}  // namespace

ThreadLimit::ThreadLimit(int threads) : outer_(std::exchange(thread_limit, threads)) {}

ThreadLimit::~ThreadLimit() { thread_limit = outer_; }

std::optional<int> quota_cores(const std::string& root) {
  std::optional<int> least;
  std::ifstream groups(root + "/proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const std::string mount = root + (controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    // Every ancestor's limit holds too, and a container may see its own group at the top.
    for (std::size_t end = path.size(); end != std::string::npos;
         end = end == 0 ? std::string::npos : path.rfind('/', end - 1)) {
      const std::optional<int> cores = quota_of_group(mount + path.substr(0, end));
      if (cores && (!least || *cores < *least)) least = cores;
    }
  }
  return least;
}

int usable_threads() {
  static const std::optional<int> quota = quota_cores();
  const int threads = std::min(allowed_threads(), omp_get_num_procs());
  return std::min(threads, quota.value_or(threads));
}

void run_in_parallel(int threads, std::int64_t tasks, TaskFunction function, const void* context) {
  // The team does not shrink to the number of tasks, since libgomp would end the threads left over.
  const int team = std::min(threads, allowed_threads());
  // With a task each, nothing is left to take over, and queues would only move between caches.
  const int count = tasks <= team ? 0 : std::min(team, kMostQueues);
  std::array<TaskQueue, kMostQueues> queues;
  for (int i = 0; i < count; ++i) queues[i].fill(share_of(tasks, count, i));
  const femode_t callers_mode = arithmetic_mode();
#pragma omp parallel num_threads(team) firstprivate(callers_mode)
  {
    // Other libraries share the pool, so each thread gets its own mode back.
    const femode_t own_mode = arithmetic_mode();
    fesetmode(&callers_mode);
    const int thread = omp_get_thread_num();
    bool is_first = true;
    const auto run = [&](std::int64_t task) {
      function(context, task, thread, std::exchange(is_first, false));
    };
    // OpenMP may have given fewer threads.
    for (std::int64_t task = thread; count == 0 && task < tasks; task += omp_get_num_threads()) run(task);
    for (int i = 0; i < count; ++i) {
      TaskQueue& queue = queues[(thread + i) % count];
      while (const std::optional<std::int64_t> task = queue.take(i == 0)) run(*task);
    }
    fesetmode(&own_mode);
  }
}

}  // namespace fusemm::cpu
