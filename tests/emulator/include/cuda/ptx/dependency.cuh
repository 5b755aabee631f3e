// Emulated launches never overlap.
#pragma once

namespace gatefuse::ptx {

inline void wait_for_prerequisites() {}
inline void launch_dependents() {}

}  // namespace gatefuse::ptx
