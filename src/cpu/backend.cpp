#include "core/backend.hpp"

#include "cpu/elementwise.hpp"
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
          }};
  return kBackend;
}

}  // namespace gatefuse
