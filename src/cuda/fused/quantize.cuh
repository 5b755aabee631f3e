// The quantizing store stage. It sees only lines, so it serves rows and columns alike: each thread
// has kCount adjacent values of one line, and neighbouring lanes have those that follow.
#pragma once

#include "cuda/fused/encode.cuh"

namespace gatefuse::cuda {

struct Place {
  uint32_t expert;
  uint32_t line;
  uint32_t position;  // along the line
  int count;          // of values to store
  bool writes_scale;
};

template <int kCount>
GF_DEVICE Amax amax_of(const float* values) {
  float largest = fabsf(values[0]);
  GF_UNROLL
  for (int i = 1; i < kCount; ++i) largest = math::max_nan(largest, fabsf(values[i]));
  return bits_of(largest);
}

// Across each run of `lanes` lanes, a power of two up to kMostLanes. The whole warp must call it.
template <int kMostLanes>
GF_DEVICE Amax largest_across(Amax amax, int lanes) {
  GF_UNROLL
  for (int distance = 1; distance < kMostLanes; distance *= 2) {
    if (distance < lanes) amax = larger(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  }
  return amax;
}

// The same for runs that may be several warps. The whole block must call it, once for each plane.
GF_DEVICE Amax largest_in_block(Amax amax, int lanes, int plane) {
  amax = largest_across<kWarpSize>(amax, lanes);
  if (lanes <= kWarpSize) return amax;
  __shared__ Amax warp_amaxes[2][kFusedThreads / kWarpSize];
  if (threadIdx.x % kWarpSize == 0) warp_amaxes[plane][threadIdx.x / kWarpSize] = amax;
  __syncthreads();
  const uint32_t warps = lanes / kWarpSize;
  const uint32_t first = threadIdx.x / kWarpSize & ~(warps - 1);
  return __reduce_max_sync(kAllLanes, warp_amaxes[plane][first + (threadIdx.x & (warps - 1))]);
}

template <int kCount>
GF_DEVICE Amax group_amax(const Quant& quant, Amax own) {
  return largest_across<kTile / kCount>(own,
                                        quant.has_groups() ? (1 << quant.group_shift) / kCount : 1);
}

// Signed, so that a negative number in the caller's amax counts as less than any magnitude.
GF_DEVICE void raise(Amax* target, Amax amax) {
  atomicMax(reinterpret_cast<int*>(target), static_cast<int>(amax));
}

// Raises one amax for the whole tensor. An early, possibly stale look at it spares nearly every
// warp the atomic, for which they would all queue.
class TensorAmax {
 public:
  GF_DEVICE void open(const Output& output, const Sweep& sweep) {
    const Amax* const target = target_of(output, sweep);
    seen_ = target != nullptr ? static_cast<int>(*target) : INT32_MAX;
  }

  GF_DEVICE Amax own() const { return own_; }
  GF_DEVICE void add(Amax amax) { own_ = larger(own_, amax); }

  // The whole warp must call it.
  GF_DEVICE void close(const Output& output, const Sweep& sweep) const {
    Amax* const target = target_of(output, sweep);
    if (target == nullptr) return;
    const Amax amax = __reduce_max_sync(kAllLanes, own_);
    if (threadIdx.x % kWarpSize == 0 && static_cast<int>(amax) > seen_) raise(target, amax);
  }

 private:
  static GF_DEVICE Amax* target_of(const Output& output, const Sweep& sweep) {
    return sweep.measure ? output.measured : output.amax;
  }

  Amax own_ = 0;
  int seen_ = 0;
};

// One thread of the grid writes the scale out, even if no row is live.
GF_DEVICE GlobalScale open_global_scale(const FusedProblem& problem, const Sweep& sweep,
                                        int plane) {
  if (sweep.measure || !problem.quant.has_global_scale()) return {};
  const Output& output = sweep.output_of(problem, plane);
  const GlobalScale global = output.global(problem.quant);
  if (blockIdx.x == 0 && threadIdx.x == 0) *output.global_scale = global.scale;
  return global;
}

template <int kBytes>
GF_DEVICE void store_bytes(std::byte* address, const uint32_t* words, int count) {
  const auto misalignment = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address));
  if (count == kBytes && misalignment % kBytes == 0)
    return ptx::store_global<kBytes>(address, words);
  GF_UNROLL
  for (int first = 0; first < kBytes; first += 4) {
    if (first + 4 <= count && misalignment % 4 == 0) {
      ptx::store_global<4>(address + first, words + first / 4);
      continue;
    }
    for (int i = first; i < min_of(count, first + 4); ++i) {
      address[i] = static_cast<std::byte>(words[first / 4] >> 8 * (i - first));
    }
  }
}

template <int kCount>
GF_DEVICE void store_scaled(const Quant& quant, const Lines& lines, const Place& place,
                            const float* values, Scale scale) {
  if (place.count == 0) return;
  if (place.writes_scale && quant.recipe != Recipe::kTensor) {
    store_scale(quant, lines.scales.address(quant, place.expert, place.line, place.position),
                scale.stored);
  }
  uint32_t words[kCount / 4];
  encode_words<kCount>(quant.format, values, scale.multiplier, words);
  if (quant.format == Dtype::kE2M1) {
    store_bytes<kCount / 2>(lines.address(Dtype::kE2M1, place.expert, place.line, place.position),
                            words, bytes_of(Dtype::kE2M1, place.count));
  } else {
    store_bytes<kCount>(lines.address(Dtype::kE4M3, place.expert, place.line, place.position),
                        words, place.count);
  }
}

}  // namespace gatefuse::cuda
