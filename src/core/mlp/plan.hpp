// What a layer asks its caller to allocate. It follows from shapes and options alone.
#pragma once

#include "core/mlp/layer.hpp"

namespace gatefuse::mlp {

// Without memory.
Saved planned_saved(const Layer& layer, DLDevice device);

// Fills in y, the saved tensors and the signature.
void describe_buffers(const Layer& layer, const Saved& saved, gf_mlp_plan& plan);

// Whether the matmul can make each weight's gradient whole, in memory of its own.
bool matmul_allocates_gradients(const Steps& steps, const Layer& layer, const Gradients& wanted);

}  // namespace gatefuse::mlp
