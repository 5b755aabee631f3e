// Runs the library on XLA's CPU threads.
#pragma once

#include <cstdint>

namespace gatefuse::xla {

// A gf_parallel_for whose state is an xla::ffi::ThreadPool.
void parallel_for(void* pool, int32_t count, void (*task)(void*, int32_t), void* task_state);

}  // namespace gatefuse::xla
