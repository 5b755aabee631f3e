// Checks every activation's functors on the host and in a plain kernel, then the GEMMs of gemms.cu.
// Exits with 1 on a mismatch, and with 77 after the host's part if there is no sm_90 GPU.
#include <cutlass/bfloat16.h>

#include <utility>

#include "checks.hpp"
#include "gatefuse/cutlass.cuh"

namespace math = gatefuse::math;

static_assert(gf::activation_id("swish") == gf::activation_id("silu"));

constexpr int kSamples = 256;
constexpr int kLanes = 4;

template <class T>
struct Sample {
  T dy, gate, up;
  T gated, dgate, dup, forward, backward;
};

template <class Act, bool kUngated, class T>
__host__ __device__ void evaluate(Sample<T>& s, const typename Act::Arguments& arguments) {
  s.gated = typename Act::template Gated<T>()(s.gate, s.up, arguments);
  s.dgate = typename Act::template GatedDgate<T>()(s.dy, s.gate, s.up, arguments);
  s.dup = typename Act::template GatedDup<T>()(s.dy, s.gate, s.up, arguments);
  if constexpr (kUngated) {
    s.forward = typename Act::template Forward<T>()(s.gate, arguments);
    s.backward = typename Act::template Backward<T>()(s.dy, s.gate, arguments);
  }
}

template <class Act, bool kUngated, class T>
__global__ void evaluate_all(Sample<T>* samples, typename Act::Arguments arguments) {
  evaluate<Act, kUngated>(samples[threadIdx.x], arguments);
}

// Checks one activation on T, which is Element or an array of it.
template <class Act, bool kUngated, class T, class Element>
void check_type(const Formula& formula, typename Act::Arguments arguments, bool on_gpu) {
  constexpr int kSize = std::is_same_v<T, Element> ? 1 : kLanes;
  const auto lane = [](T& x, int i) -> Element& {
    if constexpr (kSize == 1) {
      return x;
    } else {
      return x.data()[i % kLanes];
    }
  };

  // Odd multiples of 1/32 up to 8: BF16 holds them, and none is on a kink.
  const auto input = [](int i) { return Element((2 * (i % kSamples) + 1 - kSamples) / 32.0f); };
  std::vector<Sample<T>> samples(kSamples / kSize);
  for (int i = 0; i < kSamples; ++i) {
    Sample<T>& s = samples[i / kSize];
    lane(s.dy, i) = Element(i % 3 - 1.25f);
    lane(s.gate, i) = input(i);
    lane(s.up, i) = input(37 * i);
    for (T* result : {&s.gated, &s.dgate, &s.dup, &s.forward, &s.backward}) {
      lane(*result, i) = Element(NAN);
    }
  }

  if (on_gpu) {
    const DeviceArray<Sample<T>> device(samples);
    Sample<T>* data = device.data();
    void* parameters[] = {&data, &arguments};
    check(cudaLaunchKernel(evaluate_all<Act, kUngated, T>, 1, samples.size(), parameters));
    samples = device.read();
  } else {
    for (Sample<T>& s : samples) evaluate<Act, kUngated>(s, arguments);
  }

  const auto error = std::is_same_v<Element, float> ? fp32_error : bf16_error;
  for (int i = 0; i < kSamples; ++i) {
    Sample<T>& s = samples[i / kSize];
    const auto get = [&](T& x) -> double { return static_cast<float>(lane(x, i)); };
    const auto compare = [&](const char* functor, T& got, double wanted) {
      expect(formula.name + " " + functor, i, get(got), wanted, error(wanted));
    };
    const double dy = get(s.dy), gate = get(s.gate), up = get(s.up);
    compare("Gated", s.gated, formula.value(gate, up));
    compare("GatedDgate", s.dgate, dy * formula.dgate(gate, up));
    compare("GatedDup", s.dup, dy * formula.dup(gate, up));
    if constexpr (kUngated) {
      compare("Forward", s.forward, formula.value(gate));
      compare("Backward", s.backward, dy * formula.dgate(gate));
    }
  }
}

// Walks the library's own list, so that an activation without a formula fails. Gives their number.
template <int kId = 1>
int check_activations(bool on_gpu) {
  static constexpr const gatefuse::Info& kInfo = math::Definition<kId>::kInfo;
  static_assert(gf::activation_id(kInfo.name) == kId);
  using Act = gf::Epilogue<kId>;
  constexpr bool kUngated = kInfo.up == nullptr;

  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    const typename Act::Arguments arguments{(2.5 - 0.75 * kIndex)...};
    const Formula formula{kInfo.name, {(2.5 - 0.75 * kIndex)...}};
    using Bf16 = cutlass::bfloat16_t;
    check_type<Act, kUngated, float, float>(formula, arguments, on_gpu);
    check_type<Act, kUngated, cutlass::Array<float, kLanes>, float>(formula, arguments, on_gpu);
    check_type<Act, kUngated, cutlass::Array<Bf16, kLanes>, Bf16>(formula, arguments, on_gpu);
  }
  (std::make_index_sequence<gatefuse::epilogue::param_count(kInfo)>());

  if constexpr (math::kNextId<kId> != 0) {
    return 1 + check_activations<math::kNextId<kId>>(on_gpu);
  } else {
    return 1;
  }
}

void check_arguments() {
  using Fatrelu = gf::Epilogue<gf::activation_id("fatrelu")>;
  using Clamped = gf::Epilogue<gf::activation_id("clamped_silu")>;
  const Clamped::Gated<float> clamped;
  const double wanted = Formula{"clamped_silu", {2, 1, 0}}.value(3, 4);
  expect("default parameters", 0, clamped(3, 4, {2}), wanted, fp32_error(wanted));

  if (Clamped::Arguments().valid() || !std::isnan(Fatrelu::Forward<float>()(1))) {
    throw std::runtime_error("a missing parameter went unnoticed");
  }
  if (Clamped::Arguments(2, -1).valid() || !std::isnan(clamped(3, 4, {2, -1}))) {
    throw std::runtime_error("a parameter outside its range went unnoticed");
  }
}

bool has_hopper() {
  cudaDeviceProp properties;
  return cudaGetDeviceProperties(&properties, 0) == cudaSuccess && properties.major == 9;
}

int main() try {
  check_arguments();
  std::printf("%d activations on the host: ok\n", check_activations(false));
  if (!has_hopper()) {
    std::printf("skipped: the kernels need an sm_90 GPU\n");
    return 77;
  }
  std::printf("%d activations on the GPU: ok\n", check_activations(true));
  check_gemms();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "failed: %s\n", error.what());
  return 1;
}
