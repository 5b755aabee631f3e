#include "cpu/thread_pool.hpp"

#include <hwy/cache_control.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <system_error>
#include <thread>

namespace gatefuse::cpu {
namespace {

// Waking a sleeping thread takes longer than a small call does, so a waiter first spins a while.
class Signal {
 public:
  template <class Condition>
  void wait(Condition ready) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
    while (!ready()) {
      hwy::Pause();
      if (std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      changed_.wait(lock, ready);
      return;
    }
  }

  void notify() {
    { const std::lock_guard lock(mutex_); }  // a waiter is now before its test, or asleep
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
};

// Never destroyed: its detached threads sleep until the process ends.
class Pool {
 public:
  bool try_run(int32_t count, void (*task)(void*, int32_t), void* state) {
    const std::unique_lock lock(caller_, std::try_to_lock);
    if (!lock) return false;
    grow(count - 1);
    task_ = task;
    state_ = state;
    unfinished_ = count;
    unclaimed_ = count;
    work_.notify();
    take_tasks();
    done_.wait([&] { return unfinished_ == 0; });
    return true;
  }

 private:
  // Whoever is awake claims a task, so a thread that is slow to wake holds nobody up.
  void take_tasks() {
    for (int32_t left = unclaimed_; left > 0;) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      task_(state_, left - 1);
      if (--unfinished_ == 0) done_.notify();
      left = unclaimed_;
    }
  }

  void grow(int32_t threads) {
    try {
      for (; threads_ < threads; ++threads_) {
        std::thread([this] {
          for (;;) {
            work_.wait([&] { return unclaimed_ > 0; });
            take_tasks();
          }
        }).detach();
      }
    } catch (const std::system_error&) {
      // The system has no more threads to give; those that exist do all the tasks.
    }
  }

  std::mutex caller_;
  int32_t threads_ = 0;
  void (*task_)(void*, int32_t) = nullptr;
  void* state_ = nullptr;
  std::atomic<int32_t> unclaimed_ = 0;
  std::atomic<int32_t> unfinished_ = 0;
  Signal work_;
  Signal done_;
};

alignas(Pool) std::byte pool_storage[sizeof(Pool)];

// A forked child has none of the threads, and maybe a held lock, so it builds over the old pool.
void build_pool() { new (pool_storage) Pool; }

[[maybe_unused]] const int kFirstPool =
    (build_pool(), pthread_atfork(nullptr, nullptr, build_pool));

int count_cores() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) return CPU_COUNT(&allowed);
  return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
}

}  // namespace

int available_cores() {
  static std::atomic<int> cores = 0;  // set without a lock, which a fork could leave held
  if (cores == 0) cores = count_cores();
  return cores;
}

void run_on_pool(int32_t count, void (*task)(void*, int32_t), void* state) {
  if (std::launder(reinterpret_cast<Pool*>(pool_storage))->try_run(count, task, state)) return;
  for (int32_t i = 0; i < count; ++i) task(state, i);
}

}  // namespace gatefuse::cpu
