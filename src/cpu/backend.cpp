#include "core/backend.hpp"

#include "cpu/elementwise.hpp"
#include "cpu/fused.hpp"
#include "cpu/loops.hpp"

namespace gatefuse {

const Backend& cpu_backend() {
  static constexpr Backend kBackend{
      .describe =
          [] {
            return Outcome{GF_OK, cpu::loops().target};
          },
      .elementwise =
          [](const Problem& problem, int /*device_id*/, const gf_context& context) {
            cpu::run_elementwise(problem, context);
            return Outcome{};
          },
      .fused =
          [](const FusedProblem& problem, int /*device_id*/, const gf_context& context) {
            cpu::run_fused(problem, context);
            return Outcome{};
          },
      .update_scales =
          [](const ScaleUpdate& update, int /*device_id*/, const gf_context& /*context*/) {
            for (int64_t tensor = 0; tensor < update.count; ++tensor) update.run(tensor);
            return Outcome{};
          }};
  return kBackend;
}

}  // namespace gatefuse
