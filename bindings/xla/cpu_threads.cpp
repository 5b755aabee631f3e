#include "cpu_threads.hpp"

#include <xla/ffi/api/ffi.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>

namespace gatefuse::xla {
namespace {

struct Region {
  Region(int32_t count, void (*task)(void*, int32_t), void* state)
      : count(count), task(task), state(state) {}

  void take_tasks() {
    for (int32_t i = next++; i < count; i = next++) {
      task(state, i);
      const std::lock_guard lock(mutex);
      if (++finished == count) all_finished.notify_one();
    }
  }

  void wait() {
    std::unique_lock lock(mutex);
    all_finished.wait(lock, [this] { return finished == count; });
  }

  int32_t count;
  void (*task)(void*, int32_t);
  void* state;
  std::atomic<int32_t> next = 0;
  std::mutex mutex;
  std::condition_variable all_finished;
  int32_t finished = 0;
};

}  // namespace

// The caller may be one of the pool's threads, and all the others may be callers too, so waiting
// for a queued task could deadlock. It takes tasks itself, and waits only for those already
// running. A thread that arrives after it has returned finds none, and touches only the Region.
void parallel_for(void* pool, int32_t count, void (*task)(void*, int32_t), void* task_state) {
  const auto region = std::make_shared<Region>(count, task, task_state);
  for (int32_t i = 1; i < count; ++i) {
    static_cast<::xla::ffi::ThreadPool*>(pool)->Schedule([region] { region->take_tasks(); });
  }
  region->take_tasks();
  region->wait();
}

}  // namespace gatefuse::xla
