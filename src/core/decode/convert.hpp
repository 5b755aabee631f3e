// gf_quantize and gf_dequantize, for the formats that only weights have.
#pragma once

#include "gatefuse/gatefuse.h"

namespace gatefuse {

// These two may be given anything.
bool is_int4(const gf_output* y);
bool needs_weight_rules(const DLTensor* data, const gf_scales* scales, const gf_options* options);

void quantize_int4(const DLTensor* x, const gf_output* y, const gf_options* options,
                   const gf_context& context);

void dequantize_weights(const DLTensor* data, const gf_scales* scales, const DLTensor* y,
                        const gf_options* options, const gf_context& context);

}  // namespace gatefuse
