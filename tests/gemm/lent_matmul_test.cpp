// gf_linear_forward and gf_linear_backward where the context's matmul multiplies.

#include <gmock/gmock.h>

#include "../core/bounded.hpp"
#include "../core/elements.hpp"
#include "../core/naive_matmul.hpp"
#include "../core/test_devices.hpp"

namespace {

using Shape = std::vector<int64_t>;
using testing::HasSubstr;

constexpr int64_t kTokens = 9;
constexpr int64_t kDepth = 24;
constexpr int64_t kWidth = 16;
constexpr std::array kFeatures{int64_t{0}, int64_t{GF_MATMUL_HALF}, int64_t{GF_MATMUL_WIDE},
                               kAllMatmulFeatures};

// With experts, row 0 and the last are dead, and the second expert has none.
constexpr std::array<int32_t, 4> kOffsets{1, 4, 4, kTokens - 1};
constexpr int64_t kExperts = kOffsets.size() - 1;

struct LentLinear : OnEachDevice {
  void start(DLDataType given_dtype, int64_t features, bool given_experts = false,
             Strides given_strides = Strides::kDense) {
    dtype = given_dtype;
    experts = given_experts;
    strides = given_strides;
    options = gf::Options("silu");
    linear = {};
    linear.path = GF_PATH_UNFUSED;
    linear.zero_dead_rows = experts;
    for (size_t i = 0; i < kOffsets.size(); ++i) offsets.set(i, kOffsets[i]);
    if (experts) options.row_offsets = offsets.get();
    matmul.lend(context, features);
  }

  GuardedTensor output(const Shape& shape) const { return {dtype, shape, device(), strides}; }

  GuardedTensor input(const Shape& shape, double bound = 1) {
    GuardedTensor tensor = output(shape);
    tensor.fill_uniformly(bound, ++seed);
    return tensor;
  }

  GuardedTensor weights(int64_t rows, int64_t columns) {
    return input(experts ? Shape{kExperts, rows, columns} : Shape{rows, columns}, 0.3);
  }

  bool is_live(int64_t row) const { return !experts || (row >= kOffsets[0] && row < kOffsets[3]); }

  // x w^T or x w, where each row has its own expert's w.
  Matrix product(const GuardedTensor& x, const GuardedTensor& w, bool transposes) const {
    Matrix result(kTokens, kWidth);
    for (int64_t row = 0; row < kTokens; ++row) {
      const int64_t first = experts && row >= kOffsets[2] ? 2 * kWidth * kDepth : 0;
      const Matrix own = transposes ? Matrix(w, kWidth, kDepth, first)
                                    : transposed(Matrix(w, kDepth, kWidth, first));
      std::ranges::copy(times_transposed(Matrix(x, 1, kDepth, row * kDepth), own).values,
                        &result(row, 0));
    }
    return result;
  }

  // Plans, and then calls with exactly the planned workspace.
  template <class Call>
  gf_status run(Call call, size_t missing_bytes = 0) {
    plan = {sizeof(plan)};
    context.plan = &plan;
    const int calls = matmul.calls;
    const gf_status planned = call();
    context.plan = nullptr;
    EXPECT_EQ(matmul.calls, calls);
    if (planned != GF_OK) return planned;
    GuardedTensor workspace = guarded_bytes(plan.workspace_bytes - missing_bytes);
    context.workspace = workspace.get()->data;
    context.workspace_bytes = workspace.size();
    const gf_status status = call();
    EXPECT_TRUE(workspace.guards_are_intact());
    EXPECT_STREQ(matmul.broken_promise, nullptr);
    return status;
  }

  gf_status forward(const GuardedTensor& x, const GuardedTensor& w_gate, const GuardedTensor& w_up,
                    const gf::Output& y, size_t missing_bytes = 0) {
    return run(
        [&] {
          return gf_linear_forward(x.get(), w_gate.get(), w_up.get(), &y, &options, &linear,
                                   &context);
        },
        missing_bytes);
  }

  void check_forward() {
    const GuardedTensor x = input({kTokens, kDepth}, 2);
    const GuardedTensor w_gate = weights(kWidth, kDepth);
    const GuardedTensor w_up = weights(kWidth, kDepth);
    const GuardedTensor gate_bias = input({kWidth});
    const GuardedTensor up_bias = input({kWidth});
    const GuardedTensor row_scale = input({kTokens});
    const GuardedTensor y = output({kTokens, kWidth});
    const GuardedTensor preact = output({kTokens, 2 * kWidth});
    const gf::Output preact_output(*preact.get());
    options.gate_bias = gate_bias.get();
    options.up_bias = up_bias.get();
    options.row_scale = row_scale.get();

    // A GPU's grouped GEMM is fast only in its own type, so there a bias follows the rounding.
    const bool rounds_first = experts && !on_cpu() && dtype.code == kDLBfloat;
    const Matrix gates = maybe_rounded(product(x, w_gate, true), rounds_first ? dtype : gf::kF32);
    const Matrix ups = maybe_rounded(product(x, w_up, true), rounds_first ? dtype : gf::kF32);
    Matrix right_y(kTokens, kWidth);
    Matrix right_preact(kTokens, 2 * kWidth);
    for (int64_t row = 0; row < kTokens; ++row) {
      for (int64_t j = 0; is_live(row) && j < kWidth; ++j) {
        const Bounded gate = rounded(gates(row, j) + Bounded{gate_bias.at(j)}, dtype);
        const Bounded up = rounded(ups(row, j) + Bounded{up_bias.at(j)}, dtype);
        right_preact(row, j) = gate;
        right_preact(row, kWidth + j) = up;
        right_y(row, j) = gate_factor(Act::kSilu, gate).value * up * Bounded{row_scale.at(row)};
      }
    }
    ASSERT_EQ(forward(x, w_gate, w_up, *y.get()), GF_OK) << gf_last_error();
    EXPECT_TRUE(matches(y, right_y.values));
    const auto unsaved = y.bits();
    linear.preact = &preact_output;
    ASSERT_EQ(forward(x, w_gate, w_up, *y.get()), GF_OK) << gf_last_error();
    EXPECT_TRUE(y.bits() == unsaved);
    EXPECT_TRUE(matches(preact, right_preact.values));
  }

  void check_backward(bool in_place) {
    const GuardedTensor dy = input({kTokens, kDepth});
    const GuardedTensor w = weights(kDepth, kWidth);
    const GuardedTensor gate = input({kTokens, kWidth}, 3);
    const GuardedTensor up = input({kTokens, kWidth}, 3);
    const GuardedTensor fresh[]{output({kTokens, kWidth}), output({kTokens, kWidth})};
    const GuardedTensor& dgate = in_place ? gate : fresh[0];
    const GuardedTensor& dup = in_place ? up : fresh[1];
    const GuardedTensor dgate_bias = output({kWidth});
    const GuardedTensor dup_bias = output({kWidth});
    options.dgate_bias = dgate_bias.get();
    options.dup_bias = dup_bias.get();

    const Matrix dhidden = maybe_rounded(product(dy, w, false), dtype);
    Matrix right[]{{kTokens, kWidth}, {kTokens, kWidth}};
    Matrix sums(2, kWidth);
    for (int64_t row = 0; row < kTokens; ++row) {
      for (int64_t j = 0; is_live(row) && j < kWidth; ++j) {
        const Factor f = gate_factor(Act::kSilu, {gate.at(row * kWidth + j)});
        right[0](row, j) = dhidden(row, j) * f.slope * Bounded{up.at(row * kWidth + j)};
        right[1](row, j) = dhidden(row, j) * f.value;
        for (const int half : {0, 1})
          sums(half, j) = sums(half, j) + maybe_rounded(right[half](row, j), dtype);
      }
    }
    const gf::Output outputs[]{*dgate.get(), *dup.get()};
    const auto call = [&] {
      return gf_linear_backward(dy.get(), w.get(), gate.get(), up.get(), &outputs[0], &outputs[1],
                                &options, &linear, &context);
    };
    ASSERT_EQ(run(call), GF_OK) << gf_last_error();
    EXPECT_TRUE(matches(dgate, right[0].values));
    EXPECT_TRUE(matches(dup, right[1].values));
    EXPECT_TRUE(matches(dgate_bias, {sums.values.begin(), sums.values.begin() + kWidth}));
    EXPECT_TRUE(matches(dup_bias, {sums.values.begin() + kWidth, sums.values.end()}));
  }

  template <class Check>
  void for_each_case(Check check) {
    for (const DLDataType type : kFloatTypes) {
      for (const int64_t features : kFeatures) {
        for (const bool with_experts : {false, true}) {
          for (const Strides kind : {Strides::kDense, Strides::kPadded, Strides::kStepped}) {
            SCOPED_TRACE(testing::Message()
                         << "type " << +type.code << "/" << +type.bits << ", features " << features
                         << ", experts " << with_experts << ", strides " << static_cast<int>(kind));
            start(type, features, with_experts, kind);
            check();
          }
        }
      }
    }
  }

  DLDataType dtype = gf::kF32;
  bool experts = false;
  Strides strides = Strides::kDense;
  unsigned seed = 0;
  GuardedTensor offsets{gf::kInt32, {kExperts + 1}, device()};
  gf::Options options{"silu"};
  gf::LinearOptions linear;
  gf::Context context;
  gf_plan plan{};
  NaiveMatmul matmul;
};

TEST_P(LentLinear, Forward) {
  for_each_case([&] { check_forward(); });
}

TEST_P(LentLinear, Backward) {
  for_each_case([&] { check_backward(strides == Strides::kPadded); });
}

TEST_P(LentLinear, BackwardAddsASource) {
  for (const DLDataType type : kFloatTypes) {
    for (const bool on_device : {false, true}) {
      start(type, kAllMatmulFeatures);
      options.layout = GF_LAYOUT_UNGATED;
      const GuardedTensor dy = input({kTokens, kDepth});
      const GuardedTensor w = weights(kDepth, kWidth);
      const GuardedTensor z = input({kTokens, kWidth}, 3);
      const GuardedTensor source = input({kTokens, kWidth});
      const GuardedTensor dz = output({kTokens, kWidth});
      const float alpha = 0.75f;
      const float beta = -1.5f;
      const gf::Tensor factors[]{{&alpha, gf::kF32, {}, device()}, {&beta, gf::kF32, {}, device()}};
      linear.source = source.get();
      if (on_device) {
        linear.device_alpha = factors[0].get();
        linear.device_beta = factors[1].get();
      } else {
        linear.alpha = &alpha;
        linear.beta = &beta;
      }
      Matrix right = maybe_rounded(product(dy, w, false), dtype);
      for (int64_t i = 0; i < dz.size(); ++i) {
        const Bounded sum =
            right.values[i] * Bounded{alpha} + Bounded{source.at(i)} * Bounded{beta};
        right.values[i] = sum * gate_factor(Act::kSilu, {z.at(i)}).slope;
      }
      const gf::Output result(*dz.get());
      const auto call = [&] {
        return gf_linear_backward(dy.get(), w.get(), z.get(), nullptr, &result, nullptr, &options,
                                  &linear, &context);
      };
      ASSERT_EQ(run(call), GF_OK) << gf_last_error();
      EXPECT_TRUE(matches(dz, right.values));
    }
  }
}

TEST_P(LentLinear, DeadRowsAreLeftUnlessZerosAreAskedFor) {
  start(gf::kF32, 0, true);
  linear.zero_dead_rows = 0;
  const GuardedTensor w = weights(kWidth, kDepth);
  const GuardedTensor y = output({kTokens, kWidth});
  ASSERT_EQ(forward(input({kTokens, kDepth}), w, w, *y.get()), GF_OK) << gf_last_error();
  for (int64_t i = 0; i < y.size(); ++i) EXPECT_EQ(std::isnan(y.at(i)), !is_live(i / kWidth)) << i;
}

TEST_P(LentLinear, ThePathSaysWhoMultiplies) {
  start(gf::kF32, 0);  // no kernel of ours takes float32
  const GuardedTensor x = input({kTokens, kDepth});
  const GuardedTensor w = weights(kWidth, kDepth);
  const GuardedTensor y = output({kTokens, kWidth});
  linear.path = GF_PATH_FUSED;
  EXPECT_EQ(forward(x, w, w, *y.get()), GF_UNSUPPORTED);
  EXPECT_TRUE(y.is_all_poison());
  linear.path = GF_PATH_AUTO;
  EXPECT_EQ(forward(x, w, w, *y.get()), GF_OK);
  EXPECT_EQ(plan.kernel, GF_KERNEL_AUTO);
  EXPECT_STRNE(plan.reason, "");
  EXPECT_EQ(matmul.multiplications, 2 * kTokens * kDepth * kWidth);
}

TEST_P(LentLinear, AFaultIsNamedAndNothingIsWritten) {
  start(gf::kBF16, 0);
  const GuardedTensor x = input({kTokens, kDepth});
  const GuardedTensor w = weights(kWidth, kDepth);
  const GuardedTensor y = output({kTokens, kWidth});
  EXPECT_EQ(forward(x, w, w, *y.get(), 1), GF_WORKSPACE_TOO_SMALL);
  EXPECT_THAT(gf_last_error(), HasSubstr("workspace"));
  const gf::Tensor inside_x(x.get()->data, dtype, {kTokens, kWidth}, device());
  EXPECT_EQ(forward(x, w, w, inside_x), GF_INVALID_ARGUMENT);
  EXPECT_THAT(gf_last_error(), HasSubstr("overlaps"));
  linear.path = 3;
  EXPECT_EQ(forward(x, w, w, *y.get()), GF_INVALID_ARGUMENT);
  EXPECT_THAT(gf_last_error(), HasSubstr("path"));
  EXPECT_EQ(matmul.calls, 0);
  linear.path = GF_PATH_UNFUSED;
  matmul.failing_call = 0;
  EXPECT_EQ(forward(x, w, w, *y.get()), GF_MATMUL_FAILED);
  EXPECT_THAT(gf_last_error(), HasSubstr(std::to_string(NaiveMatmul::kFailure)));
  context.matmul = nullptr;
  context.matmul_state = nullptr;
  EXPECT_NE(forward(x, w, w, *y.get()), GF_OK);
  EXPECT_THAT(gf_last_error(), HasSubstr("matmul"));
  EXPECT_TRUE(y.is_all_poison());
}

INSTANTIATE_TEST_SUITE_P(Gemm, LentLinear, testing::ValuesIn(host_devices()), device_name);

}  // namespace
