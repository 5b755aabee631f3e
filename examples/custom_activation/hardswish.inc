// The first of two edits: an activation that the library does not have (arXiv:1905.02244).
template <>
struct Definition<kFirstCustomId> : LinearUp {
  static constexpr Info kInfo{.name = "hardswish",
                              .gate = "x * clamp(x + knee, 0, 2 * knee) / (2 * knee)",
                              .params = {positive("knee", 3)}};
  enum { kKnee };

  static GF_INLINE Dual gate(Real x, const Params& params) {
    const Dual ramp = clamped(x, params[kKnee]);
    const Real scale = reciprocal(2 * params[kKnee]);
    return weighted(x, {(ramp.value + params[kKnee]) * scale, ramp.slope * scale});
  }
};
