// Lets the user stop slow work: tuning, compiling, and waiting for another who does either.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <mutex>
#include <thread>

namespace fusemm {

/// Whether the user has asked this thread to stop. It may say so only once, so the caller must then throw
/// Interrupted. It is cheap enough for any loop.
bool is_interrupted();
void stop_if_interrupted();

template <class Mutex>
std::unique_lock<Mutex> lock_unless_interrupted(Mutex& mutex) {
  while (!mutex.try_lock()) {
    stop_if_interrupted();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return {mutex, std::adopt_lock};
}

/// Calls task(index) for each index below `count`, on at most `threads` other threads, and meanwhile
/// report(tasks done) on this one. An interrupt of this thread reaches the tasks. After one, or after a task
/// has thrown, no more start, and the exception comes out when the rest have ended.
void run_side_by_side(std::size_t count, std::size_t threads, const std::function<void(std::size_t)>& task,
                      const std::function<void(std::size_t)>& report = {});

}  // namespace fusemm
