// Chooses a shape and a geometry for the decoding GEMM. Any choice gives right results. These rules
// were fitted on an H100, to the times of all geometries for some 130 layers.
#pragma once

#include <cmath>
#include <span>

#include "cuda/decode/layer_shape.cuh"

namespace gatefuse::cuda {

class LayerLaunch {
 public:
  // `shapes` go from the fewest tokens to the most.
  LayerLaunch(const Decode& problem, std::span<const LayerShape> shapes, const Queue& queue)
      : problem_(problem), queue_(queue), shape_(&shapes.front()) {
    choose_batch(shapes);
    share_tokens();
    choose_slices();
    widen_blocks();
    choose_ahead();
  }

  [[nodiscard]] cudaError_t run() const { return shape_->run(problem_, geometry_, queue_); }

 private:
  [[nodiscard]] bool is_wide() const { return shape_->most_tokens > 2 * kTileTokens; }
  [[nodiscard]] bool is_transposed() const { return !problem_.weights[0].has_dense_rows(); }
  [[nodiscard]] uint32_t block_warps() const {
    return LayerShape::block_warps(problem_, geometry_);
  }
  [[nodiscard]] double blocks_per_sm() const {
    const dim3 grid = shape_->grid(problem_, geometry_);
    return 1.0 * grid.x * grid.y / queue_.multiprocessors;
  }
  [[nodiscard]] double warps_per_sm() const { return blocks_per_sm() * block_warps(); }

  // Changes the geometry, if a block then still fits.
  bool try_to_set(uint32_t Geometry::*field, uint32_t value) {
    Geometry changed = geometry_;
    changed.*field = value;
    const uint32_t most_warps = problem_.combines() ? shape_->most_warps : 8;
    const bool fits = LayerShape::block_warps(problem_, changed) <= most_warps &&
                      shape_->layout(problem_, changed).shared_bytes <= kMaxSharedBytes;
    if (fits) geometry_ = changed;
    return fits;
  }
  bool try_to_double_groups() { return try_to_set(&Geometry::groups, 2 * geometry_.groups); }

  // Slices must come out nearly even, and be long enough for their ring.
  void try_slices(uint32_t slices) {
    const uint32_t before = geometry_.slices;
    const uint32_t steps = shape_->steps(problem_, slices);
    const uint32_t least_steps = shape_->bits == 16 && slices > 6 ? 4 : 2;
    if (steps < least_steps || steps == shape_->steps(problem_, before) ||
        steps * slices > 1.15 * shape_->steps(problem_, 1) ||
        !try_to_set(&Geometry::slices, slices)) {
      return;
    }
    // Warps that decode cannot go faster in a second wave that is mostly empty.
    const uint32_t resident_blocks = shape_->resident_warps / block_warps();
    const double waves = blocks_per_sm() / resident_blocks;
    if (shape_->bits < 16 && waves > 1 && waves < 1.5) geometry_.slices = before;
  }

  // Few experts get more than this many rows from random routing. Those that do take another pass.
  [[nodiscard]] uint32_t likely_rows() const {
    if (problem_.apart) return 1;
    if (problem_.experts == 0) return problem_.rows;
    const double mean = 1.0 * problem_.rows / problem_.experts;
    const auto most = static_cast<uint32_t>(mean + 2 * std::sqrt(mean) + 1);
    return min_of(problem_.index ? problem_.routes.tokens : problem_.rows,
                  round_up<uint32_t>(most, kTileTokens));
  }

  // More than a tile of tokens are whole tiles. The batches of a dense layer run side by side.
  void set_batch(uint32_t rows, uint32_t most) {
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): every shape takes some tokens
    const uint32_t batches = (rows - 1) / most + 1;
    const uint32_t batch = problem_.experts != 0 ? min_of(rows, most) : ceil_div(rows, batches);
    geometry_.batch = batch <= kTileTokens ? batch : round_up<uint32_t>(batch, kTileTokens);
  }

  // A dense layer with too few warps takes smaller batches.
  void choose_batch(std::span<const LayerShape> shapes) {
    const uint32_t rows = likely_rows();
    // Of two narrow shapes, the first has shorter steps. Those are for a few microseconds of work.
    if (shapes[1].most_tokens == shapes[0].most_tokens) {
      const uint64_t weights =
          uint64_t{problem_.depth} * problem_.width * (problem_.experts != 0 ? problem_.rows : 1);
      has_short_steps_ = rows <= kTileTokens && weights < 1e5 * queue_.multiprocessors;
      if (!has_short_steps_) shapes = shapes.subspan(1);
    }
    shape_ = &shapes.front();
    while (shape_->most_tokens < rows && shape_ != &shapes.back()) ++shape_;
    set_batch(rows, shape_->most_tokens);
    if (problem_.experts != 0) return;
    if (warps_per_sm() < 4) {
      shape_ = &shapes.front();
      set_batch(rows, shape_->most_tokens);
    }
    if (warps_per_sm() < 2) set_batch(rows, kTileTokens);
  }

  // A block should read no more bytes of tokens than of weights.
  void share_tokens() {
    while (geometry_.groups * shape_->rows * shape_->bits < geometry_.batch * 16 &&
           geometry_.groups < 4 && blocks_per_sm() >= 3 && try_to_double_groups()) {
    }
  }

  // Slices make a block read longer runs of each row, which pays where it mostly waits for memory.
  [[nodiscard]] uint32_t least_slices() const {
    if (is_transposed()) return is_wide() ? 1 : 2;
    if (shape_->bits < 16 && !has_short_steps_) return 1;
    if (problem_.activation == 0) return is_wide() ? 2 : 1;
    return geometry_.batch <= kTileTokens ? 4 : 2;
  }

  // Otherwise they are there to fill the GPU.
  void choose_slices() {
    const bool plain = shape_->bits == 16;
    const double wanted_warps = plain ? 10 : 11;
    const uint32_t least = least_slices();
    for (const uint32_t slices : {2, 3, 4, 6, 8}) {
      if (warps_per_sm() < wanted_warps || slices <= least) try_slices(slices);
    }
    if (!plain && geometry_.slices == 6) try_slices(8);
  }

  // Blocks that start early go wherever there is room. If they all run at once and are bound by
  // instructions, the fullest SM sets the time; and no SM has the registers for three of 8 warps.
  void widen_blocks() {
    const bool for_many =
        (is_wide() || is_transposed()) && shape_->bits == 16 && problem_.experts != 0;
    while (block_warps() <= (for_many ? 4 : 2) && geometry_.groups < 4 && blocks_per_sm() >= 3 &&
           try_to_double_groups()) {
    }
    const bool two_each = shape_->bits < 16 && blocks_per_sm() >= 3 && blocks_per_sm() <= 4;
    const bool many_of_8_bits = is_wide() && shape_->bits == 8 && blocks_per_sm() >= 4;
    if (block_warps() <= 4 && (two_each || many_of_8_bits)) try_to_double_groups();
  }

  // A second step in flight is not worth fewer warps on an SM. A card with less shared memory than
  // an H100 only holds fewer blocks than this expects.
  void choose_ahead() {
    constexpr uint32_t kSmBytes = 228 << 10;
    constexpr uint32_t kReservedBytes = 1 << 10;  // for each block
    const bool only_waits = shape_->bits == 16 && !is_wide() && !problem_.apart;
    const uint32_t wanted_warps = only_waits ? 12 : min_of(shape_->resident_warps, 20U);
    const double resident =
        std::min<double>(std::ceil(blocks_per_sm()), std::max(wanted_warps / block_warps(), 1U));
    // With so few steps, the ring is no larger for having them all on their way.
    const bool all_at_once = problem_.chained && blocks_per_sm() <= 1 &&
                             shape_->steps(problem_, geometry_.slices) == kMostAhead;
    // Enough warps that decode hide each other's waits.
    if (shape_->bits == 16 || is_wide() || geometry_.slices > 1 || warps_per_sm() <= 20)
      try_to_set(&Geometry::ahead, all_at_once ? kMostAhead : 2);
    if ((shape_->layout(problem_, geometry_).shared_bytes + kReservedBytes) * resident > kSmBytes)
      geometry_.ahead = 1;
    if (problem_.experts == 0 && !problem_.chained) geometry_.prefetched = 1;
  }

  const Decode& problem_;
  const Queue& queue_;
  const LayerShape* shape_;
  bool has_short_steps_ = false;
  Geometry geometry_;
};

}  // namespace gatefuse::cuda
