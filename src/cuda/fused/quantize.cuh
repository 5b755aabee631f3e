// The quantizing store stage. It sees only lines, so it serves rows and columns alike.
//
// A warp takes a few turns, and in each every lane has one run of a line, its neighbours the runs
// that follow. A `Runs` type says where they are:
//   turns()               how many
//   place(turn, lane)     where a run goes; from turn to turn, addresses are evenly spaced and
//                         counts never grow
//   for_each_amax(f)      calls f(turn, largest magnitude) on this lane's runs
//   for_each_values(f)    calls f(turn, values)
// Scales are worked out between those two loops, by one lane each: if every lane of a group did it,
// that would take as many instructions as all the rest.
#pragma once

#include <type_traits>

#include "cuda/fused/amax.cuh"
#include "cuda/fused/encode.cuh"
#include "cuda/fused/held.cuh"
#include "gatefuse/math/ptx/arithmetic.cuh"

namespace gatefuse::cuda {

struct Place {
  uint32_t expert;
  uint32_t line;
  uint32_t position;  // along the line
  int count;          // of values to store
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

// A word for each of this warp's runs: first its largest magnitude, then its multiplier.
GF_DEVICE uint32_t* run_table() {
  return reinterpret_cast<uint32_t*>(ptx::dynamic_shared_memory()) +
         (threadIdx.x - lane_id()) * kMostTurns;
}

// Stores the first `count` of kBytes bytes, at any alignment.
template <int kBytes>
GF_DEVICE void store_some(std::byte* address, const uint32_t* words, int count) {
  const auto misalignment = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(address));
  if (count == kBytes && misalignment % kBytes == 0)
    return ptx::store_global<kBytes>(address, words);
  GF_UNROLL
  for (int first = 0; first < kBytes; first += 4) {
    uint32_t word = words[first / 4];
    if (first + 4 <= count && misalignment % 4 == 0) {
      ptx::store_global<4>(address + first, &word);
      continue;
    }
    GF_NO_UNROLLING
    for (int i = first; i < min_of(count, first + 4); ++i, word >>= 8)
      address[i] = static_cast<std::byte>(word);
  }
}

template <int kBytes, bool kWhole>
GF_DEVICE void store_bytes(std::byte* address, const uint32_t* words, int count) {
  kWhole ? ptx::store_global<kBytes>(address, words) : store_some<kBytes>(address, words, count);
}

// Stores cast(value * multiplier_of(turn, values)). The whole warp must call it, and calls that.
template <class Runs, class MultiplierOf>
GF_DEVICE void store_runs(Dtype format, const Lines& lines, const Runs& runs,
                          MultiplierOf multiplier_of) {
  const auto address_of = [&](uint32_t turn) {
    const Place place = runs.place(turn, lane_id());
    return lines.address(format, place.expert, place.line, place.position);
  };
  std::byte* first = address_of(0);
  int64_t stride = address_of(Runs::kTurnsAtOnce) - first;
  ptx::materialize(first);
  ptx::materialize(stride);
  const auto store_all = [&](auto whole) {
    runs.for_each_values([&](uint32_t turn, const float* values) {
      const float multiplier = multiplier_of(turn, values);
      const int count = whole ? kRun : runs.place(turn, lane_id()).count;
      if (count == 0) return;
      // Turns that are taken at once are neighbouring lines.
      std::byte* const address = first + turn / Runs::kTurnsAtOnce * stride +
                                 turn % Runs::kTurnsAtOnce * lines.line_stride;
      uint32_t words[kRun / 4];
      if (format == Dtype::kE2M1) {
        encode_fp4<kRun>(values, multiplier, words);
        store_bytes<kRun / 2, whole>(address, words, bytes_of(Dtype::kE2M1, count));
      } else {
        encode_bytes<kRun>(format, values, multiplier, words);
        store_bytes<kRun, whole>(address, words, count);
      }
    });
  };
  // Nearly every warp has only full, aligned runs, and gets a loop that does not ask each time.
  const auto misalignment =
      static_cast<uint32_t>(reinterpret_cast<uintptr_t>(first) | stride | lines.line_stride);
  if (__all_sync(kAllLanes, runs.place(runs.turns() - 1, lane_id()).count == kRun &&
                                (misalignment & (bytes_of(format, kRun) - 1)) == 0)) {
    store_all(std::true_type{});
  } else {
    store_all(std::false_type{});
  }
}

// Fills the run table with multipliers, for groups of 2^lane_shift runs, four or eight.
// finish(place, amax) returns that of the group which starts at a live place. The whole warp must
// call it.
template <class Runs, class Finish>
GF_DEVICE void find_multipliers(const Runs& runs, int lane_shift, TensorAmax& tensor,
                                Finish finish) {
  uint32_t* const table = run_table();
  __syncwarp();
  runs.for_each_amax([&](uint32_t turn, Amax amax) { table[turn * kWarpSize + lane_id()] = amax; });
  __syncwarp();
  GF_NO_UNROLLING
  for (uint32_t first = lane_id() << lane_shift; first < runs.turns() * kWarpSize;
       first += kWarpSize << lane_shift) {
    Amax amax = table[first];
    GF_UNROLL
    for (int i = 1; i < 4; ++i) amax = larger(amax, table[first + i]);
    GF_UNROLL
    for (int i = 4; i < 8 && lane_shift == 3; ++i) amax = larger(amax, table[first + i]);
    tensor.add(amax);
    const Place place = runs.place(first / kWarpSize, first % kWarpSize);
    if (place.count > 0) table[first] = bits_of(finish(place, amax));
  }
  __syncwarp();
}

GF_DEVICE float found_multiplier(uint32_t turn, int lane_shift) {
  return float_of(run_table()[turn * kWarpSize + (lane_id() >> lane_shift << lane_shift)]);
}

// The runs in one group of scales, as a power of two, up to a tile's side.
GF_DEVICE int group_lane_shift(const Quant& quant) { return min_of<int>(quant.group_shift, 7) - 4; }

GF_DEVICE float settle_scale(const Quant& quant, const Lines& lines, const Place& place, Amax amax,
                             GlobalScale global, bool stores) {
  const Scale scale = scale_for(quant, amax, global);
  if (stores)
    store_scale(quant, lines.scales.address(quant, place.expert, place.line, place.position),
                scale.stored);
  return scale.multiplier;
}

// Groups of one or two runs have nothing to share, so their scales are worked out on the way. The
// recipe is made a constant for that: this is the loop in which FP4 spends its time.
template <Recipe kRecipe, class Runs>
GF_DEVICE void store_small_groups(Quant quant, const Lines& lines, const Runs& runs,
                                  GlobalScale global, TensorAmax& tensor) {
  constexpr bool kMx = kRecipe == Recipe::kMx;
  quant.recipe = kRecipe;
  quant.group_shift = kMx ? 5 : 4;
  quant.line_shift = 0;
  quant.scale_dtype = kMx ? Dtype::kE8M0 : Dtype::kE4M3;
  store_runs(kMx ? quant.format : Dtype::kE2M1, lines, runs,
             [&](uint32_t turn, const float* values) {
               float largest = fabsf(values[0]);
               GF_UNROLL
               for (int i = 1; i < kRun; ++i) largest = ptx::max_nan(largest, fabsf(values[i]));
               Amax amax = bits_of(largest);
               tensor.add(amax);
               if constexpr (kMx) amax = larger(amax, __shfl_xor_sync(kAllLanes, amax, 1));
               const Place place = runs.place(turn, lane_id());
               return settle_scale(quant, lines, place, amax, global,
                                   place.count > 0 && (!kMx || lane_id() % 2 == 0));
             });
}

// Returns false, having done nothing, for the other recipes.
template <class Runs>
GF_DEVICE bool store_if_small_groups(const Quant& quant, const Lines& lines, const Runs& runs,
                                     GlobalScale global, TensorAmax& tensor) {
  if (quant.recipe == Recipe::kMx)
    store_small_groups<Recipe::kMx>(quant, lines, runs, global, tensor);
  if (quant.recipe == Recipe::kNvfp4)
    store_small_groups<Recipe::kNvfp4>(quant, lines, runs, global, tensor);
  return quant.recipe == Recipe::kMx || quant.recipe == Recipe::kNvfp4;
}

template <class Runs>
GF_DEVICE Amax amax_of(const Runs& runs) {
  Amax result = 0;
  runs.for_each_amax([&](uint32_t /*turn*/, Amax amax) { result = larger(result, amax); });
  return result;
}

}  // namespace gatefuse::cuda
