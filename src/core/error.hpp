// Failures travel as exceptions inside the library, and become a status at the C boundary.
#pragma once

#include <exception>
#include <sstream>
#include <stdexcept>
#include <string>

#include "gatefuse/gatefuse.h"

namespace gatefuse {

struct Failure : std::runtime_error {
  Failure(gf_status status, const std::string& message)
      : std::runtime_error(message), status(status) {}

  gf_status status;
};

template <class... Parts>
[[gnu::cold]] std::string join(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  return message.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(gf_status status, const Parts&... parts) {
  throw Failure(status, join(parts...));
}

// A message names the argument, the value found, the rule and the way out.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(GF_INVALID_ARGUMENT, parts...);
}

gf_status record_error(gf_status status, const char* function, const char* message) noexcept;

template <class Body>
gf_status guarded(const char* function, Body&& body) noexcept {
  try {
    body();
    return GF_OK;
  } catch (const Failure& failure) {
    return record_error(failure.status, function, failure.what());
  } catch (const std::exception& exception) {
    return record_error(GF_INTERNAL_ERROR, function, exception.what());
  }
}

}  // namespace gatefuse
