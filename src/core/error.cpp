#include "core/error.hpp"

#include <array>
#include <cstdio>

namespace gatefuse {
namespace {

thread_local std::array<char, 1024> last_error{};

}  // namespace

gf_status record_error(gf_status status, const char* function, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, message);
  return status;
}

}  // namespace gatefuse

const char* gf_last_error() { return gatefuse::last_error.data(); }
