// gatefuse/ggml.hpp for ctypes.

#include <algorithm>
#include <string>

#include "gatefuse/ggml.hpp"

// Returns null after a refusal, and points `error` at its message.
extern "C" ggml_tensor* add_glu(ggml_context* context, ggml_tensor* gate, ggml_tensor* up,
                                const char* name, const float* params, int param_count, int layout,
                                int block_size, const char** error) {
  static std::string message;
  try {
    gf::Activation activation(name);
    activation.param_count = param_count;
    std::copy_n(params, param_count, activation.params);
    if (up != nullptr) return gf::ggml::glu(context, gate, up, activation);
    return gf::ggml::glu(context, gate, activation, static_cast<gf_layout>(layout), block_size);
  } catch (const gf::Error& refusal) {
    message = refusal.what();
    *error = message.c_str();
    return nullptr;
  }
}
