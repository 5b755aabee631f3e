#include "cpu/fused_sink.hpp"

namespace gatefuse::cpu {

void raise(Amax* target, Amax amax) {
  Amax seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (
      static_cast<int32_t>(seen) < static_cast<int32_t>(amax) &&
      !__atomic_compare_exchange_n(target, &seen, amax, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

Sink::Sink(const FusedProblem& problem, const Sweep& sweep, int plane)
    : problem_(problem),
      output_(sweep.output_of(problem, plane)),
      tensor_amax_(sweep.measure ? output_.measured : output_.amax),
      global_(sweep.measure ? GlobalScale{} : output_.global(problem.quant)) {}

Sink::~Sink() {
  if (tensor_amax_ != nullptr) raise(tensor_amax_, largest_);
}

Amax Sink::measure(const std::byte* values, int count) {
  Amax amax = 0;
  loops().group_amaxes(values, problem_.round_to, round_up(count, 16), round_up(count, 16), &amax);
  largest_ = larger(largest_, amax);
  return amax;
}

void Sink::store(const Lines& lines, const Run& run, std::optional<Amax> shared, bool opens_line) {
  const Quant& quant = problem_.quant;
  const int count = round_up(run.count, 16);
  const int group = quant.has_groups() ? 1 << quant.group_shift : count;
  std::array<Amax, kStrip / 16> amaxes;
  std::array<float, kStrip / 16> multipliers;
  amaxes[0] = shared.value_or(0);
  if (!shared && (quant.has_groups() || tensor_amax_ != nullptr)) {
    loops().group_amaxes(run.values, problem_.round_to, count, group, amaxes.data());
  }
  for (int index = 0; index * group < count; ++index) {
    largest_ = larger(largest_, amaxes[index]);
    const Scale scale = scale_for(quant, amaxes[index], global_);
    multipliers[index] = scale.multiplier;
    const uint32_t position = run.position + index * group;
    if (quant.has_groups() ? quant.opens_scale(run.line, position)
                           : opens_line && quant.recipe == Recipe::kToken) {
      store_scale(quant, lines.scales.address(quant, run.expert, run.line, position), scale.stored);
    }
  }

  std::byte* const target = lines.address(quant.format, run.expert, run.line, run.position);
  const bool fp4 = quant.format == Dtype::kE2M1;
  std::array<std::byte, kStrip> codes;
  const bool direct = !fp4 && count == run.count;
  loops().encode(run.values, problem_.round_to, count, group, multipliers.data(), quant.format,
                 direct ? target : codes.data());
  if (fp4) {
    for (int i = 0; i < bytes_of(Dtype::kE2M1, run.count); ++i)
      target[i] = (codes[2 * i] & std::byte{15}) | codes[2 * i + 1] << 4;
  } else if (!direct) {
    std::memcpy(target, codes.data(), run.count);
  }
}

}  // namespace gatefuse::cpu
