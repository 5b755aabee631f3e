// The library's own threads, for callers that bring none.
#pragma once

#include <cstdint>

namespace gatefuse::cpu {

inline constexpr int64_t kMaxThreads = 1024;

// The cores that this process was allowed to use when it first asked.
int available_cores();

// Calls task(state, i) for each i in [0, count) on up to `count` threads, the caller's among them.
// A caller that finds the pool busy does its tasks itself. After fork, the child gets a new pool.
void run_on_pool(int32_t count, void (*task)(void* state, int32_t i), void* state);

}  // namespace gatefuse::cpu
