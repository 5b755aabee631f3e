// Hopper's warpgroup multiply: 64 rows by 32 bytes of depth, both operands in shared memory.
#pragma once

#include <cstdint>

#include "core/formats.hpp"

namespace gatefuse::ptx {

// Describes a matrix stored with the 128-byte swizzle, in blocks of 8 lines of 128 bytes. Where the
// depth runs across the lines, `chunk_bytes` lie between one 64 columns and the next.
__device__ __forceinline__ uint64_t matrix_descriptor(uint32_t address, uint32_t chunk_bytes = 16) {
  constexpr uint64_t kSwizzle128 = 1;
  constexpr uint64_t kBlockBytes = 1024;
  return kSwizzle128 << 62 | kBlockBytes / 16 << 32 |
         (chunk_bytes / 16 << 16 | address / 16 % 0x4000);
}

// The parts of the instruction's text that depend on the operands. The second is transposed if
// kTransposed is 1, and both are if it is 2.
template <Dtype kDtype, int kTransposed>
struct Operands;

#define GF_OPERANDS(dtype, transposed, types, transposes) \
  template <>                                             \
  struct Operands<Dtype::dtype, transposed> {             \
    static constexpr char kTypes[] = types;               \
    static constexpr char kTransposes[] = transposes;     \
  }
GF_OPERANDS(kBF16, 0, "k16.f32.bf16.bf16", ", 0, 0");
GF_OPERANDS(kBF16, 1, "k16.f32.bf16.bf16", ", 0, 1");
GF_OPERANDS(kBF16, 2, "k16.f32.bf16.bf16", ", 1, 1");
GF_OPERANDS(kF16, 0, "k16.f32.f16.f16", ", 0, 0");
GF_OPERANDS(kF16, 1, "k16.f32.f16.f16", ", 0, 1");
GF_OPERANDS(kF16, 2, "k16.f32.f16.f16", ", 1, 1");
GF_OPERANDS(kE4M3, 0, "k32.f32.e4m3.e4m3", "");
GF_OPERANDS(kE5M2, 0, "k32.f32.e5m2.e4m3", "");
#undef GF_OPERANDS

#define GF_FIRST_64                                                                  \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GF_NEXT_32                                                                   \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define GF_SUMS_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define GF_SUMS_16(i) GF_SUMS_4(i), GF_SUMS_4((i) + 4), GF_SUMS_4((i) + 8), GF_SUMS_4((i) + 12)
#define GF_SUMS_32(i) GF_SUMS_16(i), GF_SUMS_16((i) + 16)

// Starts sums = a b, or sums += a b, for 128 columns.
template <class Kind>
__device__ __forceinline__ void wgmma(float (&sums)[64], uint64_t a, uint64_t b, int accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128%67 {" GF_FIRST_64
      "}, %64, %65, p, 1, 1%68; }"
      : GF_SUMS_32(0), GF_SUMS_32(32)
      : "l"(a), "l"(b), "r"(accumulate), "C"(Kind::kTypes), "C"(Kind::kTransposes));
}

// The same for 192.
template <class Kind>
__device__ __forceinline__ void wgmma(float (&sums)[96], uint64_t a, uint64_t b, int accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %98, 0; wgmma.mma_async.sync.aligned.m64n192%99 {" GF_FIRST_64
      ", " GF_NEXT_32 "}, %96, %97, p, 1, 1%100; }"
      : GF_SUMS_32(0), GF_SUMS_32(32), GF_SUMS_32(64)
      : "l"(a), "l"(b), "r"(accumulate), "C"(Kind::kTypes), "C"(Kind::kTransposes));
}

#undef GF_FIRST_64
#undef GF_NEXT_32
#undef GF_SUMS_4
#undef GF_SUMS_16
#undef GF_SUMS_32

__device__ __forceinline__ void begin_wgmmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_wgmmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once at most the kPending latest groups are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_wgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from reading these before the wait that comes just before this.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
  GF_UNROLL
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// A warpgroup gives up registers, or takes those that another gave up.
template <int kCount>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace gatefuse::ptx
