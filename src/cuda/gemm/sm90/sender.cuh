// Takes a warp's patches to global memory with TMA.
//
// While the tensor cores read shared memory, all warps together get about 55 accesses of 512 bytes
// through in a step. Storing a patch by hand would take three of them for each that this takes.
#pragma once

#include "cuda/gemm/epilogues/patch.cuh"
#include "cuda/gemm/sm90/tiling.cuh"
#include "cuda/ptx/barrier.cuh"

namespace gatefuse::cuda::sm90 {

// See warp_tile.cuh. The same lane is elected each time.
template <class T>
struct Sender {
  template <class Visitor>
  GF_DEVICE void send(Visitor for_each_patch) const {
    ptx::fence_async_proxy();
    __syncwarp();
    if (ptx::is_elected()) {
      for_each_patch([&](auto patch, int result, Spot spot) {
        ptx::store_box(patch.address(), arguments.results[result],
                       T::kOverRows ? ptx::Corner{spot.first_column, spot.first_row, expert}
                                    : clipped(spot.first_column, 0, spot.first_row, spot.rows));
      });
      ptx::commit_stores();
    }
    __syncwarp();
  }

  static GF_DEVICE void wait() {
    ptx::wait_for_stores_to_read();
    __syncwarp();
  }

  const Arguments& arguments;
  uint32_t expert;
};

}  // namespace gatefuse::cuda::sm90
