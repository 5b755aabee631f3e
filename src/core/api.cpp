// The exported functions.

#include "core/abi_struct.hpp"
#include "core/activations.hpp"
#include "core/backend.hpp"
#include "core/error.hpp"
#include "core/validate.hpp"

namespace gatefuse {
namespace {

const Backend& backend_for(int device_type) {
  if (device_type == kDLCPU) return cpu_backend();
  if (device_type == kDLCUDA) return cuda_backend();
  fail(GF_UNSUPPORTED, "device_type is ", device_type, "; there are back ends for kDLCPU (",
       int{kDLCPU}, ") and kDLCUDA (", int{kDLCUDA}, ").");
}

const char* succeed(const Outcome& outcome) {
  if (outcome.status != GF_OK) fail(outcome.status, outcome.message);
  return outcome.message;
}

template <class T>
T& require(T* pointer, const char* name) {
  if (pointer == nullptr) refuse(name, " is null; this call needs it.");
  return *pointer;
}

void run(const Arguments& arguments, const gf_context* given_context) {
  const Call call = validate(arguments);
  const gf_context context = validate(given_context);
  if (call.empty) return;
  const Backend& backend = backend_for(call.device.device_type);
  succeed(backend.elementwise(call.problem, call.device.device_id, context));
}

}  // namespace
}  // namespace gatefuse

using namespace gatefuse;

const char* gf_version() { return GATEFUSE_VERSION; }

int32_t gf_activation_count() { return static_cast<int32_t>(activations().size()); }

gf_status gf_activation_describe(int32_t index, gf_activation_info* info) {
  return guarded(__func__, [&] {
    if (index < 0 || index >= gf_activation_count()) {
      refuse("index is ", index, "; it must be from 0 to ", gf_activation_count() - 1, ".");
    }
    write_struct(activations()[index], info, "info");
  });
}

gf_status gf_activation_find(const char* name, int32_t* id) {
  return guarded(__func__, [&] { require(id, "id") = find_activation(&require(name, "name")).id; });
}

gf_status gf_forward(const DLTensor* gate, const DLTensor* up, const gf_output* y,
                     const gf_options* options, const gf_context* context) {
  return guarded(__func__, [&] {
    run({.direction = Direction::kForward, .gate = gate, .up = up, .y = y, .options = options},
        context);
  });
}

gf_status gf_backward(const DLTensor* dy, const DLTensor* gate, const DLTensor* up,
                      const gf_output* dgate, const gf_output* dup, const gf_options* options,
                      const gf_context* context) {
  return guarded(__func__, [&] {
    run({.direction = Direction::kBackward,
         .dy = dy,
         .gate = gate,
         .up = up,
         .dgate = dgate,
         .dup = dup,
         .options = options},
        context);
  });
}

gf_status gf_backend_info(int32_t device_type, const char** description) {
  return guarded(__func__, [&] {
    require(description, "description") = succeed(backend_for(device_type).describe());
  });
}
