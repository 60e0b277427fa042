// Threads and forks.
#include "cpu/threads.hpp"

#include <gtest/gtest.h>
#include <omp.h>
#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <fstream>
#include <thread>

#include "cpu/calls.hpp"

namespace fusemm::cpu {
namespace {

namespace fs = std::filesystem;

/// A product with K splits and reductions, on numbers whose sums depend on the order.
class CpuThreads : public testing::Test {
 protected:
  void SetUp() override {
    for (test::HostTensor& tensor : call_.arguments) {
      for (std::int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, random_.below(1 << 20) * 1e-6 - 0.5);
    }
    omp_set_num_threads(4);
  }
  void TearDown() override { omp_set_num_threads(threads_before_); }

  [[nodiscard]] std::unique_ptr<target::Kernel> kernel(int splits) const {
    return make_kernel(call_.problem(), {.config = {.tile = {{18, 32, 40}}, .split_k = splits}},
                       {simd_levels().back(), 4});
  }

  [[nodiscard]] std::vector<double> results_of(const target::Kernel& kernel) const {
    test::Call call = call_;
    run(kernel, call);
    std::vector<double> results;
    for (const test::HostTensor& result : call.results) {
      for (std::int64_t i = 0; i < result.size(); ++i) results.push_back(result.get(i));
    }
    return results;
  }

 private:
  int threads_before_ = omp_get_max_threads();
  test::Random random_{1};
  test::Call call_{
      graph_of("h = a @ b; return h.sum(dim=0), h.logsumexp(dim=1), h.mean()", {{70, 150}, {150, 90}}),
      random_};
};

TEST_F(CpuThreads, BitsDoNotDependOnWhoRunsWhatOrWhen) {
  for (const int splits : {1, 3}) {
    const auto shared = kernel(splits);
    const std::vector<double> first = results_of(*shared);
    std::vector<std::thread> callers;
    for (int threads = 1; threads <= 4; ++threads) {
      callers.emplace_back([&, threads] {
        omp_set_num_threads(threads);
        for (int i = 0; i < 5; ++i) EXPECT_EQ(results_of(*shared), first);
      });
    }
    for (std::thread& caller : callers) caller.join();
#pragma omp parallel num_threads(2)
    EXPECT_EQ(results_of(*shared), first);
  }
}

TEST_F(CpuThreads, EveryTaskRunsOnceWhoeverTakesIt) {
  // The last team is smaller than was planned, and the one before has more threads than queues.
  for (const auto& [planned, allowed] : {std::pair{3, 3}, {70, 70}, {9, 2}}) {
    omp_set_num_threads(allowed);
    for (const int tasks : {2, 500}) {
      std::vector<std::atomic<int>> runs(tasks);
      for_each_task(planned, tasks, [&](std::int64_t task, int /*thread*/) { ++runs[task]; });
      EXPECT_EQ(std::count(runs.begin(), runs.end(), 1), tasks);
    }
  }
}

TEST_F(CpuThreads, AForkedChildAndItsParentBothGoOn) {
  const auto shared = kernel(1);
  const std::vector<double> first = results_of(*shared);
  const pid_t child = fork();
  if (child == 0) {
    alarm(60);
    _exit(results_of(*shared) == first ? 0 : 1);
  }
  EXPECT_EQ(results_of(*shared), first);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(CpuThreads, ATinyProblemStartsNoThread) {
  const auto count_threads = [] { return std::distance(fs::directory_iterator("/proc/self/task"), {}); };
  // A new thread has no OpenMP pool yet.
  std::thread([&] {
    test::Random random(1);
    test::Call call(graph_of("y = gelu(a @ b).sum(dim=0)", {{12, 16}, {16, 20}}), random);
    omp_set_num_threads(4);
    const auto before = count_threads();
    run(*make_kernel(call.problem(), {}, {simd_levels().back(), 4}), call);
    EXPECT_LE(count_threads(), before);
    EXPECT_EQ(call.first_fault(), "");
  }).join();
}

TEST_F(CpuThreads, ObeyOpenMpAndAffinity) {
  std::thread([] {
    omp_set_num_threads(1);
    EXPECT_EQ(usable_threads(), 1);
    omp_set_num_threads(4);
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(usable_threads(), 1);
  }).join();
}

std::optional<int> quota_with(const std::vector<std::pair<std::string, std::string>>& files) {
  const fs::path root = fs::path(testing::TempDir()) / ("fusemm-quota-" + std::to_string(getpid()));
  for (const auto& file : files) {
    fs::create_directories((root / file.first).parent_path());
    std::ofstream(root / file.first) << file.second;
  }
  const std::optional<int> cores = quota_cores(root);
  fs::remove_all(root);
  return cores;
}

TEST(CpuQuota, IsTheLeastOfAllGroupsAbove) {
  const std::string groups = "proc/self/cgroup";
  EXPECT_EQ(quota_with({}), std::nullopt);
  EXPECT_EQ(quota_with({{groups, "0::/\n"}, {"sys/fs/cgroup/cpu.max", "max 100000\n"}}), std::nullopt);
  EXPECT_EQ(quota_with({{groups, "0::/\n"}, {"sys/fs/cgroup/cpu.max", "50000 100000\n"}}), 1);
  EXPECT_EQ(quota_with({{groups, "0::/a/b\n"},
                        {"sys/fs/cgroup/a/cpu.max", "250000 100000\n"},
                        {"sys/fs/cgroup/a/b/cpu.max", "800000 100000\n"}}),
            3);
  for (const bool limited : {true, false}) {
    EXPECT_EQ(quota_with({{groups, "3:cpuset:/\n2:cpu,cpuacct:/docker/1\n"},
                          {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", limited ? "200000\n" : "-1\n"},
                          {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}}),
              limited ? std::optional(2) : std::nullopt);
  }
}

}  // namespace
}  // namespace fusemm::cpu
