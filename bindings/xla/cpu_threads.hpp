// Runs the library on XLA's CPU threads.
#pragma once

#include <cfenv>
#include <cstdint>

namespace gatefuse::xla {

// XLA's threads flush subnormals to zero, which would change scales and the smallest results.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  KeepSubnormals(const KeepSubnormals&) = delete;
  KeepSubnormals& operator=(const KeepSubnormals&) = delete;
  ~KeepSubnormals() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

// A gf_parallel_for whose state is an xla::ffi::ThreadPool.
void parallel_for(void* pool, int32_t count, void (*task)(void*, int32_t), void* task_state);

}  // namespace gatefuse::xla
