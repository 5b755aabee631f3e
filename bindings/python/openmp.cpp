#include "openmp.hpp"

#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

namespace gatefuse::python {
namespace {

// The entry point that GCC emits for a parallel region. LLVM's and Intel's runtimes have it too.
using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

template <class Function>
Function find(const char* name) {
  return reinterpret_cast<Function>(dlsym(RTLD_DEFAULT, name));
}

Parallel parallel() {
  static const auto function = find<Parallel>("GOMP_parallel");
  return function;
}

// libgomp hangs in a forked child; the library's own pool does not.
std::atomic<bool> forked = false;
[[maybe_unused]] const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

struct Region {
  int32_t count;
  void (*task)(void*, int32_t);
  void* state;
  std::atomic<int32_t> next = 0;
};

void take_tasks(void* data) {
  Region& region = *static_cast<Region*>(data);
  for (int32_t i = region.next++; i < region.count; i = region.next++) region.task(region.state, i);
}

void run(void* /*state*/, int32_t count, void (*task)(void*, int32_t), void* task_state) {
  Region region{count, task, task_state};
  // The whole team, even for fewer tasks: libgomp ends and restarts threads when a team shrinks.
  parallel()(take_tasks, &region, 0, 0);
}

}  // namespace

gf_parallel_for openmp_parallel_for() { return parallel() != nullptr && !forked ? run : nullptr; }

}  // namespace gatefuse::python
