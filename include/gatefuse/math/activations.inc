// Every activation, as y = f(gate) * v(up). Kernels, bindings, tests and docs all read this list.
//
// To add one, specialize Definition with the next id, and follow docs/architecture.md. Ids are
// part of the ABI. A definition must keep a NaN, give its limits at infinity, and make no NaN from
// a finite input; the helpers of functions.inc do.

// Gated, this is the original GLU (arXiv:1612.08083).
template <>
struct Definition<1> : LinearUp {
  static constexpr Info kInfo{.name = "sigmoid", .aliases = "glu", .gate = "1 / (1 + exp(-x))"};

  static GF_INLINE Dual gate(Real x, const Params&) { return sigmoid(x); }
};

template <>
struct Definition<2> : LinearUp {
  static constexpr Info kInfo{.name = "relu", .aliases = "reglu", .gate = "max(x, 0)"};

  static GF_INLINE Dual gate(Real x, const Params&) {
    const Real value = at_least(x, 0.0f);
    return {value, select(x > 0.0f, 1.0f, value)};
  }
};

template <>
struct Definition<3> : LinearUp {
  static constexpr Info kInfo{
      .name = "relu2", .aliases = "sreglu srelu relu_squared", .gate = "max(x, 0)^2"};

  static GF_INLINE Dual gate(Real x, const Params&) {
    const Real relu = at_least(x, 0.0f);
    return {relu * relu, relu + relu};
  }
};

template <>
struct Definition<4> : LinearUp {
  static constexpr Info kInfo{.name = "fatrelu",
                              .gate = "x if x > threshold else 0",
                              .params = {{"threshold", "finite (or minus infinity, for none)",
                                          -kInfinity, FLT_MAX, kRequired}}};
  enum { kThreshold };

  static GF_INLINE Dual gate(Real x, const Params& params) {
    // Not even minus infinity is at or below a NaN.
    const float threshold = params[kThreshold] < -FLT_MAX ? kNan : params[kThreshold];
    return {select(x <= threshold, 0.0f, x),
            select(x <= threshold, 0.0f, select(x <= kInfinity, 1.0f, x))};
  }
};

// Gated, this is SwiGLU (arXiv:2002.05202).
template <>
struct Definition<5> : LinearUp {
  static constexpr Info kInfo{.name = "silu", .aliases = "swiglu swish", .gate = "x * sigmoid(x)"};

  static GF_INLINE Dual gate(Real x, const Params&) { return weighted(x, sigmoid(x)); }
};

template <>
struct Definition<6> : LinearUp {
  static constexpr Info kInfo{
      .name = "gelu_erf", .aliases = "geglu_erf", .gate = "x * (1 + erf(x / sqrt(2))) / 2"};

  // weighted(x, normal_cdf(x)) in fewer steps: on both sides, it is ReLU less |x| times the tail.
  static GF_INLINE Dual gate(Real x, const Params&) {
    const NormalTail tail = normal_tail(x);
    const Real left_slope = tail.density * (tail.ratio - tail.distance);
    return {fma(-(tail.distance * tail.ratio), tail.density, at_least(x, 0.0f)),
            select(x < 0.0f, left_slope, 1.0f - left_slope)};
  }
};

template <>
struct Definition<7> : LinearUp {
  static constexpr Info kInfo{.name = "gelu_tanh",
                              .aliases = "geglu_tanh gelu_new gelu_pytorch_tanh",
                              .gate = "x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3))) / 2"};

  // (1 + tanh(z)) / 2 is sigmoid(2z), which keeps the negative tail.
  static GF_INLINE Dual gate(Real x, const Params&) {
    constexpr float kLinear = 1.5957691216f;
    constexpr float kCubic = 0.0713548163f;
    const Real x2 = x * x;
    const Dual s = sigmoid(x * fma(x2, kCubic, kLinear));
    const Real inner_slope = fma(at_most(x2, FLT_MAX), 3 * kCubic, kLinear);
    return weighted(x, {s.value, s.slope * inner_slope});
  }
};

template <>
struct Definition<8> : LinearUp {
  static constexpr Info kInfo{.name = "gelu_quick",
                              .aliases = "geglu_quick qgeglu qgelu quick_gelu",
                              .gate = "x * sigmoid(1.702 * x)"};

  static GF_INLINE Dual gate(Real x, const Params&) { return weighted(x, sigmoid(x, 1.702f)); }
};

// gpt-oss uses (7, 1.702, 1), DeepSeek (limit, 1, 0).
template <>
struct Definition<9> {
  static constexpr Info kInfo{
      .name = "clamped_silu",
      .aliases = "clamped_swiglu",
      .gate = "min(x, limit) * sigmoid(alpha * min(x, limit))",
      .up = "clamp(x, -limit, limit) + offset",
      .params = {bound("limit"), positive("alpha", 1), finite("offset", 0)}};
  enum { kLimit, kAlpha, kOffset };

  static GF_INLINE Dual gate(Real x, const Params& params) {
    const Real inner = at_most(x, params[kLimit]);
    const Dual f = weighted(inner, sigmoid(inner, params[kAlpha]));
    return {f.value, select(x > params[kLimit], 0.0f, f.slope)};
  }

  static GF_INLINE Dual up(Real x, const Params& params) {
    const Dual v = clamped(x, params[kLimit]);
    return {v.value + params[kOffset], v.slope};
  }
};

// Unlike clamped_silu, this caps after the SiLU.
template <>
struct Definition<10> {
  static constexpr Info kInfo{.name = "step_silu",
                              .aliases = "step_swiglu",
                              .gate = "min(x * sigmoid(x), limit)",
                              .up = "clamp(x, -limit, limit)",
                              .params = {bound("limit")}};
  enum { kLimit };

  static GF_INLINE Dual gate(Real x, const Params& params) {
    return capped(weighted(x, sigmoid(x)), params[kLimit]);
  }

  static GF_INLINE Dual up(Real x, const Params& params) { return clamped(x, params[kLimit]); }
};

// Kimi K3 uses (4, 25).
template <>
struct Definition<11> {
  static constexpr Info kInfo{.name = "situ",
                              .aliases = "situglu situ_glu",
                              .gate = "beta1 * tanh(x / beta1) * sigmoid(x)",
                              .up = "beta2 * tanh(x / beta2)",
                              .params = {positive("beta1"), positive("beta2")}};
  enum { kBeta1, kBeta2 };

  static GF_INLINE Dual gate(Real x, const Params& params) {
    const Dual t = soft_cap(x, params[kBeta1]);
    const Dual s = sigmoid(x);
    return {t.value * s.value, fma(t.value, s.slope, t.slope * s.value)};
  }

  static GF_INLINE Dual up(Real x, const Params& params) { return soft_cap(x, params[kBeta2]); }
};
