// What the example checks itself with: float64 formulas that share no code with gatefuse.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numbers>
#include <stdexcept>
#include <string>
#include <vector>

// y = f(gate) * v(up) by name. Its derivatives are central differences, so keep inputs off kinks.
struct Formula {
  std::string name;
  std::vector<double> params = {};

  double value(double gate, double up = 1) const {
    const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
    const auto clip = [](double x, double limit) { return std::clamp(x, -limit, limit); };
    const auto soft_cap = [](double x, double cap) { return cap * std::tanh(x / cap); };
    const double relu = std::max(gate, 0.0);
    if (name == "sigmoid") return sigmoid(gate) * up;
    if (name == "relu") return relu * up;
    if (name == "relu2") return relu * relu * up;
    if (name == "fatrelu") return gate > params.at(0) ? gate * up : 0;
    if (name == "silu") return gate * sigmoid(gate) * up;
    if (name == "gelu_erf") return gate * (1 + std::erf(gate / std::numbers::sqrt2)) / 2 * up;
    if (name == "gelu_tanh") {
      const double inner = std::sqrt(2 / std::numbers::pi) * (gate + 0.044715 * std::pow(gate, 3));
      return gate * (1 + std::tanh(inner)) / 2 * up;
    }
    if (name == "gelu_quick") return gate * sigmoid(1.702 * gate) * up;
    if (name == "clamped_silu") {
      const double capped = std::min(gate, params.at(0));
      return capped * sigmoid(params.at(1) * capped) * (clip(up, params.at(0)) + params.at(2));
    }
    if (name == "step_silu") {
      return std::min(gate * sigmoid(gate), params.at(0)) * clip(up, params.at(0));
    }
    if (name == "situ") {
      return soft_cap(gate, params.at(0)) * sigmoid(gate) * soft_cap(up, params.at(1));
    }
    if (name == "hardswish") return gate * (clip(gate / params.at(0), 1) + 1) / 2 * up;
    throw std::runtime_error("checks.hpp has no formula for " + name);
  }

  static constexpr double kStep = 1e-6;

  double dgate(double gate, double up = 1) const {
    return (value(gate + kStep, up) - value(gate - kStep, up)) / (2 * kStep);
  }
  double dup(double gate, double up) const {
    return (value(gate, up + kStep) - value(gate, up - kStep)) / (2 * kStep);
  }
};

// FP32 results are promised to 1e-4. The constant is for slopes that cross zero.
inline double fp32_error(double wanted) { return 1e-4 * std::abs(wanted) + 2e-5; }
inline double bf16_error(double wanted) { return fp32_error(wanted) + std::abs(wanted) / 256; }

// Throws at the first wrong element. A NaN is always wrong.
inline void expect(const std::string& what, size_t index, double got, double wanted, double error) {
  if (std::abs(got - wanted) <= error) return;
  char values[100];
  std::snprintf(values, sizeof values, ": element %zu is %.9g, not %.9g", index, got, wanted);
  throw std::runtime_error(what + values);
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
class DeviceArray {
 public:
  // All bits are set, which is a NaN: an element that no kernel writes fails its check.
  explicit DeviceArray(size_t size) : size_(size) {
    check(cudaMalloc(&data_, size * sizeof(T)));
    check(cudaMemset(data_, 0xff, size * sizeof(T)));
  }
  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) {
    check(cudaMemcpy(data_, values.data(), size_ * sizeof(T), cudaMemcpyHostToDevice));
  }
  DeviceArray(const DeviceArray&) = delete;
  DeviceArray& operator=(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  T* data() const { return data_; }

  std::vector<T> read() const {
    std::vector<T> values(size_);
    check(cudaMemcpy(values.data(), data_, size_ * sizeof(T), cudaMemcpyDeviceToHost));
    return values;
  }

 private:
  size_t size_;
  T* data_ = nullptr;
};

void check_gemms();
