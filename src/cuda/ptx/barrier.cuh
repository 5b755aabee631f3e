// Barriers in shared memory, by their 32-bit addresses, and the hardware's numbered ones.
#pragma once

#include <cstdint>

namespace gatefuse::ptx {

__device__ __forceinline__ void init_barrier(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Orders the ordinary accesses of shared memory that this thread has synchronized with before its
// later TMA copies and wgmmas, which go through another proxy.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Every thread of the cluster calls it. Afterwards, all can use each other's barriers.
__device__ __forceinline__ void publish_barriers() {
  asm volatile(
      "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; "
      "barrier.cluster.wait;" ::
          : "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// The same, at that address in the block `rank` of the cluster.
__device__ __forceinline__ void arrive_in_block(uint32_t barrier, uint32_t rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      " mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
      "r"(rank)
      : "memory");
}

// The phase then ends only once copies have also delivered that many bytes.
__device__ __forceinline__ void arrive_and_expect(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The same, at that address in the block `rank` of the cluster.
__device__ __forceinline__ void arrive_and_expect_in_block(uint32_t barrier, uint32_t bytes,
                                                           uint32_t rank) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %2;"
      " mbarrier.arrive.expect_tx.shared::cluster.b64 _, [remote], %1; }" ::"r"(barrier),
      "r"(bytes), "r"(rank)
      : "memory");
}

// Counts as one arrival, once this thread's earlier cp.async copies are complete.
__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Returns once the latest phase with this parity has ended. On a new barrier, parity 1 has.
__device__ __forceinline__ void wait_for_phase(uint32_t barrier, uint32_t parity) {
#ifdef NDEBUG
  asm volatile(
      "{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
      " @!ended bra AGAIN; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
#else  // a fault in the protocol ends the kernel, rather than hanging the GPU
  asm volatile(
      "{ .reg .pred ended; .reg .b32 tries; mov.b32 tries, 0x1000000;"
      " AGAIN: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1, 100;"
      " sub.u32 tries, tries, 1; setp.eq.or.u32 ended, tries, 0, ended; @!ended bra AGAIN;"
      " setp.eq.u32 ended, tries, 0; @ended trap; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
#endif
}

// A numbered barrier lets its waiters go once kThreads have waited or signalled.
template <int kThreads>
__device__ __forceinline__ void wait_at(uint32_t number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void signal_at(uint32_t number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

}  // namespace gatefuse::ptx
