// Finds the rows of inputs that a block of the decoding GEMM multiplies, without a sort.
//
// blockIdx.y is an expert. If there are fewer rows than experts it is a row, and the first row of
// each expert works for all of them. In a dense layer it is a share of the rows. Where rows are
// kept apart it is a row, or the token whose rows the block combines.
#pragma once

#include "cuda/decode/tile.cuh"

namespace gatefuse::cuda {

// What is found stays in shared memory, since the main loop has no registers to spare.
class alignas(16) BlockRows {
 public:
  // Of this object, whose list is only as long as it needs to be.
  static GF_INLINE uint32_t bytes(const Decode& problem) {
    return sizeof(BlockRows) + (is_listed(problem) ? 2 * min_of(problem.rows, kMostListed) : 0);
  }
  static GF_INLINE bool is_listed(const Decode& problem) { return problem.index && !problem.apart; }

  // All threads call clear(), which touches no global memory, and then find() and move_on() in
  // turn.
  GF_DEVICE void clear() {
    if (threadIdx.x == 0) *this = {};
    __syncthreads();
  }
  GF_DEVICE void find(const DecodePlan& plan) {
    if (plan.listed) {
      find_in_index(plan, first_);
    } else if (plan.apart) {
      if (threadIdx.x == 0) {
        set(0, blockIdx.y, 1);
        if (!plan.combining) expert_ = expert_of(plan, blockIdx.y);
        if (expert_ == plan.experts) count_ = 0;
      }
    } else if (plan.offsets != nullptr) {
      find_in_offsets(plan);
    } else if (threadIdx.x == 0) {
      const uint32_t first = blockIdx.y * plan.dense_share;
      set(0, first, min_of(plan.dense_share, plan.rows - first));
    }
    __syncthreads();
  }

  static GF_DEVICE bool may_move_on(const DecodePlan& plan) {
    return plan.listed && plan.rows > kMostListed;
  }

  // Whether ids are left. A window with too many matches is searched again, in narrow ones.
  GF_DEVICE bool move_on(const DecodePlan& plan) {
    if (!may_move_on(plan)) return false;
    const bool overflowed = count_ > kMostListed;
    const uint32_t next = common(overflowed ? first_ : first_ + window_);
    if (next >= plan.rows) return false;
    __syncthreads();
    if (threadIdx.x == 0) {
      first_ = next;
      count_ = 0;
      if (overflowed) window_ = kMostListed;
    }
    __syncthreads();
    return true;
  }

  GF_DEVICE uint32_t expert() const { return common(expert_); }
  GF_DEVICE uint32_t count() const { return common(count_ > limit_ ? 0 : count_); }
  // The order of a list varies from run to run, but no row's result depends on its place.
  GF_DEVICE uint32_t row(const DecodePlan& plan, uint32_t index) const {
    return first_ + (plan.listed ? reinterpret_cast<const uint16_t*>(this + 1)[index] : index);
  }

  // The blocks of the grid's first column share this out.
  static GF_DEVICE void fill_routes(const DecodePlan& plan) {
    if (!plan.fills_routes() || blockIdx.x != 0) return;
    GF_NO_UNROLLING
    for (uint32_t row = blockIdx.y * blockDim.x + threadIdx.x; row < plan.rows;
         row += gridDim.y * blockDim.x) {
      const uint32_t expert = expert_of(plan, row);
      plan.routes.rows[row] = expert < plan.experts ? row : Routes::kNoRow;
      plan.routes.expert_ids[row] = expert;
    }
  }

  // As Decode::expert_of, whose loop over any number of axes would delay every block.
  static GF_DEVICE uint32_t expert_of(const DecodePlan& plan, uint32_t row) {
    uint32_t low = 0;
    uint32_t high = 0;
    const std::byte* const id = id_of(plan, row);
    ptx::load_global<4>(id, &low);
    if (plan.index.dtype == Dtype::kInt64) ptx::load_global<4>(id + 4, &high);
    return min_of(high == 0 ? low : ~0U, plan.experts);
  }

 private:
  static constexpr uint32_t kMostListed = 1024;

  static GF_DEVICE bool is_for_a_row(const Decode& problem) {
    return problem.rows < problem.experts;
  }

  // The index has one or two axes.
  static GF_DEVICE const std::byte* id_of(const DecodePlan& plan, uint32_t row) {
    if (plan.index.rank == 1) return plan.index.data + row * plan.index.strides[0];
    const uint32_t column = plan.index_width.split(row);
    return plan.index.data + column * plan.index.strides[0] + row * plan.index.strides[1];
  }

  GF_DEVICE void set(uint32_t expert, uint32_t first, uint32_t count) {
    expert_ = expert;
    first_ = first;
    count_ = count;
    limit_ = count;
  }

  GF_DEVICE void find_in_offsets(const DecodePlan& plan) {
    const bool for_a_row = is_for_a_row(plan);
    const uint32_t end = for_a_row ? plan.experts : blockIdx.y + 1;
    GF_NO_UNROLLING
    for (uint32_t expert = (for_a_row ? 0 : blockIdx.y) + threadIdx.x; expert < end;
         expert += blockDim.x) {
      const uint32_t first = plan.offsets[expert];
      const uint32_t count = plan.offsets[expert + 1] - first;
      if (!for_a_row || (first == blockIdx.y && count > 0)) set(expert, first, count);
    }
  }

  // Of a long index, a thread has several low words in flight, and then looks at the few that
  // match.
  GF_DEVICE void find_in_index(const DecodePlan& plan, uint32_t first) {
    constexpr uint32_t kInFlight = 8;
    const uint32_t expert = is_for_a_row(plan) ? expert_of(plan, blockIdx.y) : blockIdx.y;
    const uint32_t end = expert < plan.experts ? min_of(first + window_, plan.rows) : 0;
    if (threadIdx.x == 0) expert_ = expert;
    GF_NO_UNROLLING
    for (uint32_t row = first + threadIdx.x; row < end; row += kInFlight * blockDim.x) {
      uint32_t candidates = (1U << kInFlight) - 1;
      if (plan.rows > blockDim.x && plan.index.rank == 1) {
        candidates = 0;
        GF_UNROLL
        for (uint32_t i = 0; i < kInFlight; ++i) {
          const std::byte* const id = id_of(plan, min_of(row + i * blockDim.x, end - 1));
          candidates |= uint32_t{*reinterpret_cast<const uint32_t*>(id) == expert} << i;
        }
      }
      GF_NO_UNROLLING
      for (; candidates != 0; candidates &= candidates - 1) {
        const uint32_t each = row + __popc(~candidates & (candidates - 1)) * blockDim.x;
        if (each >= end) break;
        if (expert_of(plan, each) != expert) continue;
        const uint32_t place = atomicAdd(&count_, 1U);
        if (place < kMostListed) reinterpret_cast<uint16_t*>(this + 1)[place] = each - first;
        if (is_for_a_row(plan) && each < blockIdx.y) limit_ = 0;
      }
    }
  }

  uint32_t expert_ = 0;
  uint32_t first_ = 0;
  uint32_t count_ = 0;
  uint32_t window_ = 1 << 16;     // the ids that are searched together
  uint32_t limit_ = kMostListed;  // of count_; zero if an earlier row has this expert
};

// The rows that are multiplied together.
struct Batch {
  GF_DEVICE Batch(const DecodePlan& plan, const BlockRows& all, uint32_t first)
      : rows(all), start(first), count(min_of(all.count() - first, plan.geometry.batch)) {}

  GF_DEVICE uint32_t row(const DecodePlan& plan, uint32_t index) const {
    return rows.row(plan, start + index);
  }

  const BlockRows& rows;
  uint32_t start;
  uint32_t count;
};

}  // namespace gatefuse::cuda
