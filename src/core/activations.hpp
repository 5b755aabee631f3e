// The run-time list of activations, built from their definitions.
#pragma once

#include <span>
#include <string_view>

#include "gatefuse/math/definition.hpp"

namespace gatefuse {

std::span<const gf_activation_info> activations();

const gf_activation_info& find_activation(std::string_view name);
const gf_activation_info& find_activation(int id);

// Checks the activation against the layout, and returns its parameters with the defaults filled in.
Params read_activation(const gf_options& options);

}  // namespace gatefuse
