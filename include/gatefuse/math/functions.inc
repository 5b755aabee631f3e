// The functions that activations are written in, and the product rule.
//
// Like activations.inc, this has no include guard: it is read once for each kind of `Real` (float
// in scalar.hpp, a vector for each CPU target). The includer provides Real's operators and fma,
// abs, select, is_nan, at_least, at_most, saturate, exp2, exp2_in_range, reciprocal and divide.

// A function's value and derivative. Forward kernels drop the slope as dead code.
struct Dual {
  Real value;
  Real slope;
};

inline constexpr float kLog2E = 1.44269504f;

GF_INLINE Real clamp(Real x, Real limit) { return at_most(at_least(x, -limit), limit); }

// A slope that comes from a comparison would otherwise hide a NaN.
GF_INLINE Real keep_nan(Real x, Real result) { return select(is_nan(x), x, result); }

// sigmoid(x) from exp(-x). Value and slope keep their relative accuracy in both tails, and reach
// zero exactly.
GF_INLINE Dual logistic(Real odds) {
  const Real s = reciprocal(odds + 1.0f);
  return {s, s * saturate(odds * s)};  // odds * s is 1 - s without the cancellation
}

// sigmoid(rate * x), with the slope taken in x.
GF_INLINE Dual sigmoid(Real x, Real rate = 1.0f) {
  const Dual s = logistic(exp2(x * (rate * -kLog2E)));
  return {s.value, s.slope * rate};
}

// beta * tanh(x / beta). Scaling the constants and not x leaves less to do for each element.
GF_INLINE Dual soft_cap(Real x, Real beta) {
  const Real z = x * (reciprocal(beta) * (-2.0f * kLog2E));
  const Dual s = logistic(exp2(z));
  // tanh is 2s - 1, which cancels near zero. Up to 1/4, four terms of its series are within 4e-7.
  constexpr float kUnit = 0.25f / (kLog2E * kLog2E);  // (x / beta)^2 = kUnit * z^2
  const Real z2 = z * z;
  Real series = fma(-17.0f / 315 * kUnit * kUnit * kUnit, z2, 2.0f / 15 * kUnit * kUnit);
  series = fma(fma(series, z2, -1.0f / 3 * kUnit), z2, 1.0f);
  return {select(z2 < 0.0625f / kUnit, series * x, fma(s.value, beta + beta, -beta)),
          s.slope * 4.0f};
}

// The normal distribution's mass beyond `distance` is `density * ratio` (Mills' ratio), which does
// not cancel as 1 + erf does.
struct NormalTail {
  Real distance;  // |x|, but finite
  Real density;
  Real ratio;
};

// The coefficients come from tools/fit_polynomials.py.
GF_INLINE NormalTail normal_tail(Real x) {
  const Real a = at_most(abs(x), 13.2f);  // where the density has just become zero
  const Real density = exp2_in_range(fma(a * a, -0.5f * kLog2E, -1.32574806f));
  const Real above = fma(fma(a + 6.9773974f, a, 21.026785f), a, 28.713408f);
  const Real below = fma(fma(fma(a + 6.975081f, a, 22.085924f), a, 35.05611f), a, 22.909992f);
  return {a, density, divide(above, below)};
}

GF_INLINE Dual normal_cdf(Real x) {
  const NormalTail tail = normal_tail(x);
  const Real mass = tail.density * tail.ratio;
  return {select(x < 0.0f, mass, 1.0f - mass), tail.density};
}

// x * weight(x), for a weight that rises from 0 to 1. Where x is infinite and its factor is zero,
// the largest finite x stands in, which gives the limit and not a NaN.
GF_INLINE Dual weighted(Real x, Dual weight) {
  const Real floored = at_least(x, -FLT_MAX);
  return {floored * weight.value, fma(at_most(floored, FLT_MAX), weight.slope, weight.value)};
}

// In both of these the gradient passes on the limit itself.
GF_INLINE Dual capped(Dual f, Real limit) {
  return {at_most(f.value, limit), select(f.value > limit, 0.0f, f.slope)};
}

GF_INLINE Dual clamped(Real x, Real limit) {
  return {clamp(x, limit), keep_nan(x, select(abs(x) > limit, 0.0f, 1.0f))};
}

// The base of every definition with v(up) = up.
struct LinearUp {
  static GF_INLINE Dual up(Real x, const Params&) { return {x, 1.0f}; }
};

struct Gradients {
  Real dgate;
  Real dup;
};

template <class Definition>
GF_INLINE Real forward(Real gate, Real up, const Params& params) {
  return Definition::gate(gate, params).value * Definition::up(up, params).value;
}

// Slopes are multiplied in first: a zero slope must not meet a product that has overflowed.
template <class Definition>
GF_INLINE Gradients backward(Real dy, Real gate, Real up, const Params& params) {
  const Dual f = Definition::gate(gate, params);
  const Dual v = Definition::up(up, params);
  return {f.slope * v.value * dy, f.value * v.slope * dy};
}
