// Runs a grid one block at a time, with a fiber for each CUDA thread. A fiber runs until it waits
// at a barrier or a shuffle. Odd blocks take their threads in reverse, so that a missing barrier
// shows in one order or the other.

#include <cuda_runtime.h>
#include <ucontext.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

namespace emulator {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = size_t{256} << 10;

struct Barrier {
  unsigned arrived = 0;
  unsigned generation = 0;
};

struct Warp {
  Barrier barrier;
  std::array<std::array<Words, kWarpSize>, 2> values;  // by generation, so one wait is enough
};

struct Fiber {
  void* resume[5];
  std::unique_ptr<char[]> stack;
  bool finished;
};

void* scheduler[5];
std::array<Fiber, kMaxThreads> fibers;
std::array<Warp, kMaxThreads / kWarpSize> warps;
Barrier block_barrier;
const std::function<void()>* body;
bool progressed;

// swapcontext makes a system call for each switch. These builtins only move the stack pointer.
[[gnu::noinline, gnu::no_sanitize_address]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::no_sanitize_address]] void switch_fiber(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

void yield() { switch_fiber(fibers[threadIdx.x].resume, scheduler); }

void fiber_main() {
  for (;;) {
    (*body)();
    fibers[threadIdx.x].finished = progressed = true;
    yield();
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void start(Fiber& fiber) {
  static ucontext_t context;
  fiber.stack = std::make_unique_for_overwrite<char[]>(kStackBytes);
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  makecontext(&context, fiber_main, 0);
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

void wait(Barrier& barrier, unsigned threads) {
  progressed = true;
  const unsigned generation = barrier.generation;
  if (++barrier.arrived == threads) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield();
}

void run_block(bool reversed) {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].finished = false;
  for (bool waiting = true; waiting;) {
    waiting = progressed = false;
    for (unsigned turn = 0; turn < blockDim.x; ++turn) {
      threadIdx.x = reversed ? blockDim.x - 1 - turn : turn;
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.finished) continue;
      fiber.stack ? switch_fiber(scheduler, fiber.resume) : start(fiber);
      waiting |= !fiber.finished;
    }
    if (waiting && !progressed) {
      std::fprintf(stderr, "block %u waits for threads that will never arrive\n", blockIdx.x);
      std::abort();
    }
  }
}

}  // namespace

void run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, const std::function<void()>& kernel) {
  static std::mutex one_grid;
  const std::lock_guard lock(one_grid);
  gridDim = blocks;
  blockDim = threads;
  body = &kernel;
  std::vector<std::byte> shared(shared_bytes);
  shared_memory = shared.data();
  bool reversed = false;
  for (blockIdx.z = 0; blockIdx.z < blocks.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < blocks.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x, reversed = !reversed) {
        std::ranges::fill(shared, std::byte{0xFF});  // NaNs, for whoever reads before a write
        run_block(reversed);
      }
    }
  }
}

void sync_block() { wait(block_barrier, blockDim.x); }

const std::array<Words, kWarpSize>& exchange(const Words& own) {
  Warp& warp = warps[threadIdx.x / kWarpSize];
  auto& values = warp.values[warp.barrier.generation % 2];
  values[threadIdx.x % kWarpSize] = own;
  wait(warp.barrier, kWarpSize);
  return values;
}

uint32_t shuffle(uint32_t value, unsigned source_lane) { return exchange({value})[source_lane][0]; }

}  // namespace emulator
