#include "team.hpp"

#include <ggml-backend-impl.h>

#include <atomic>
#include <exception>

namespace gatefuse::ggml {

Team::Team(const Host& host) {
  const ggml_backend_device* const cpu = host.device_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
  if (cpu == nullptr) return;
  const Library library(reinterpret_cast<const void*>(cpu->iface.init_backend));
  parallel_ = library.find<Parallel>("GOMP_parallel");
}

gf_context Team::context() {
  const gf_parallel_for run = [](void* team, int32_t count, void (*task)(void*, int32_t),
                                 void* state) {
    static_cast<Team*>(team)->for_each(count, [=](int i) { task(state, i); });
  };
  return {.struct_size = sizeof(gf_context),
          .parallel_for = parallel_ != nullptr ? run : nullptr,
          .parallel_for_state = this,
          .threads = threads_};
}

void Team::for_each(int count, const std::function<void(int)>& task) const {
  std::atomic<int> next = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  auto take_tasks = [&] {
    try {
      for (int i = next++; i < count; i = next++) task(i);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  };
  // The whole team, even for fewer tasks: libgomp ends and restarts threads when a team shrinks.
  parallel_([](void* body) { (*static_cast<decltype(take_tasks)*>(body))(); }, &take_tasks,
            threads_, 0);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace gatefuse::ggml
