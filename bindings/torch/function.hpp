// C functions of the PyTorch that the process has loaded.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace gatefuse::torch {

inline constexpr const char* kCudaLibrary = "libtorch_cuda.so";

// Or null.
inline void* find(const char* library, const char* name) {
  void* const handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? dlsym(handle, name) : nullptr;
}

// A function that returns 0 on success.
template <class... Arguments>
class Function {
 public:
  explicit Function(const char* name, const char* library = "libtorch_cpu.so")
      : name_(name), pointer_(reinterpret_cast<int32_t (*)(Arguments...)>(find(library, name))) {
    if (pointer_ == nullptr)
      throw std::runtime_error(std::string("gatefuse found no ") + name + " in PyTorch's " +
                               library + ".");
  }

  [[nodiscard]] int32_t attempt(Arguments... arguments) const { return pointer_(arguments...); }

  void operator()(Arguments... arguments) const {
    if (attempt(arguments...) != 0)
      throw std::runtime_error(std::string("PyTorch's ") + name_ + " failed, and has logged why.");
  }

 private:
  const char* name_;
  int32_t (*pointer_)(Arguments...);
};

}  // namespace gatefuse::torch
