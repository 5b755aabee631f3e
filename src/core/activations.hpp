// The run-time list of activations, built from their definitions.
#pragma once

#include <span>
#include <string_view>

#include "gatefuse/math/definition.hpp"

namespace gatefuse {

std::span<const gf_activation_info> activations();

const gf_activation_info& find_activation(std::string_view name);
const gf_activation_info& find_activation(int id);

// Checks the given parameters and fills in the defaults.
Params resolve_params(const gf_activation_info& info, const gf_activation& given);

}  // namespace gatefuse
