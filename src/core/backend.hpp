// What the core asks of a back end. The CUDA one crosses a library boundary, so it reports a
// failure as a status and a message, never as an exception.
#pragma once

#include "core/decode/problem.hpp"
#include "core/elementwise/problem.hpp"
#include "core/gemm/problem.hpp"
#include "core/lora/problem.hpp"
#include "core/quantize/problem.hpp"
#include "core/quantize/scale_update.hpp"
#include "core/routing/problem.hpp"

namespace gatefuse {

struct Outcome {
  gf_status status = GF_OK;
  const char* message = "";  // valid until this thread's next call into the back end
};

template <class Work>
using Run = Outcome (*)(const Work& work, int device_id, const gf_context& context);

inline constexpr size_t kProblemBytes =
    sizeof(Problem) + sizeof(QuantizeProblem) + sizeof(ScaleUpdate) + sizeof(GemmProblem) +
    sizeof(RoutingProblem) + sizeof(WeightProblem) + sizeof(LoraProblem);

struct Backend {
  // These two come first and never move, so that a table from another build is recognized.
  const char* version = GATEFUSE_VERSION;
  size_t problem_bytes = kProblemBytes;

  // On success, the message describes the hardware.
  Outcome (*describe)() = nullptr;
  // The calling thread's. Null for a back end with one device.
  Outcome (*current_device)(int& device_id) = nullptr;
  Run<Problem> elementwise = nullptr;
  Run<QuantizeProblem> quantize = nullptr;
  Run<ScaleUpdate> update_scales = nullptr;
  // A back end without GEMMs leaves these three null.
  Outcome (*inspect)(int device_id, Card& card) = nullptr;
  Run<GemmProblem> gemm = nullptr;
  Run<LoraProblem> lora = nullptr;
  Run<RoutingProblem> routing = nullptr;
  Run<WeightProblem> weights = nullptr;
};

const Backend& cpu_backend();

// Loads the CUDA library on first use, or fails with the reason.
const Backend& cuda_backend();

const Backend& backend_for(int device_type);

// Returns the message, or fails with it.
const char* succeed(const Outcome& outcome);

template <class Work>
void submit(Run<Work> Backend::*entry, const Work& work, DLDevice device,
            const gf_context& context) {
  succeed((backend_for(device.device_type).*entry)(work, device.device_id, context));
}

}  // namespace gatefuse
