// Checks the arguments of gf_linear_forward and gf_linear_backward.
#pragma once

#include <array>
#include <ostream>

#include "core/array.hpp"
#include "core/gemm/problem.hpp"
#include "core/ledger.hpp"

namespace gatefuse {

// As the caller gave them, not yet trusted.
struct GemmArguments {
  Direction direction = Direction::kForward;
  const DLTensor* x = nullptr;  // or dy
  const DLTensor* weights[2] = {};
  const DLTensor* saved[2] = {};
  const gf_output* outputs[2] = {};  // y; or dgate and dup
  const gf_options* options = nullptr;
  const gf_linear_options* linear = nullptr;
  // The rest are for a layer.
  bool preact_as_weights = false;  // it has their pairs, and not halves
  bool may_write_dead_rows = false;
  Array row_tokens;  // see Multiplicand

  // More depth, which only a fused kernel takes: [rows, depth], and [width, depth] for each half.
  Array more_x;
  std::array<Array, 2> more_weights;

  // That of x, once its rows have been gathered.
  [[nodiscard]] Shape rows_shape() const {
    const Shape shape = Array(x).shape();
    return row_tokens ? shape_of({row_tokens.size(0), shape.width()}) : shape;
  }
};

// With these, coordinates and tiles count in 31 bits.
inline constexpr int64_t kMaxSide = int64_t{1} << 28;
inline constexpr int64_t kMaxResults = int64_t{1} << 40;

inline bool is_forced(const gf_linear_options& linear) {
  return linear.path == GF_PATH_FUSED || linear.kernel != GF_KERNEL_AUTO ||
         linear.depth_slices != 0;
}

// The path, the kernel and the slices of the depth. `name` is the struct's.
void check_wishes(const gf_linear_options& linear, const char* name);

// A call can be right and still fit no kernel. Such reasons wait until all else has been checked.
// A call with one may still run, on another kernel, so noting it must not allocate.
class Obstacle : std::streambuf {
 public:
  Obstacle() { setp(reason_.data(), &reason_.back()); }
  Obstacle(const Obstacle&) = delete;

  template <class... Parts>
  void note(const Parts&... parts) {
    if (*this) return;
    std::ostream reason(this);
    (reason << ... << parts);
  }

  explicit operator bool() const { return reason_[0] != '\0'; }
  [[nodiscard]] const char* reason() const { return reason_.data(); }

 private:
  std::array<char, 256> reason_{};
};

struct GemmCall {
  TensorReader& reader;
  gf_options options{};
  gf_linear_options linear{};
  GemmProblem problem;
  Ledger ledger;
  Obstacle to_all;    // kernels
  Obstacle to_tiles;  // all but the decoding kernel
};

// Leaves the choice of kernel to choose_kernel, and the ledger to be checked with the workspace.
void read_gemm_call(const GemmArguments& arguments, GemmCall& call);

}  // namespace gatefuse
