// The activations and their derivatives as CUTLASS epilogue functors; docs/cutlass.md is the guide.
//
//   using Gelu = gf::Epilogue<gf::activation_id("gelu_tanh")>;
//   using Fusion = cutlass::epilogue::fusion::LinCombEltAct<Gelu::Forward, Element, float>;
//
// Only what is in namespace gf is public. No library needs to be linked.
#pragma once

#include <cutlass/array.h>

#include <string_view>
#include <type_traits>

#include "gatefuse/math/scalar.hpp"

namespace gatefuse::epilogue {

constexpr bool has_word(std::string_view words, std::string_view wanted) {
  if (words.empty()) return false;
  const size_t end = words.find(' ');
  return words.substr(0, end) == wanted ||
         (end != std::string_view::npos && has_word(words.substr(end + 1), wanted));
}

// Gives 0 for an unknown name.
template <int kId = 1>
constexpr int find_id(std::string_view name) {
  const Info& info = math::Definition<kId>::kInfo;
  if (has_word(info.name, name) || has_word(info.aliases, name)) return kId;
  if constexpr (math::kNextId<kId> != 0) return find_id<math::kNextId<kId>>(name);
  return 0;
}

constexpr int param_count(const Info& info) {
  int count = 0;
  while (count < GF_MAX_PARAMS && info.params[count].name != nullptr) ++count;
  return count;
}

// function(operands...) in FP32, on scalars or on each element of arrays.
template <class Function, class T, class... Others>
GF_INLINE T map(Function function, const T& first, const Others&... others) {
  static_assert(!std::is_integral_v<T> && sizeof(T) <= sizeof(float),
                "gf::Epilogue: the compute type must be float or a narrower floating type.");
  return T(function(static_cast<float>(first), static_cast<float>(others)...));
}

template <class Function, class T, int kSize, class... Others>
GF_INLINE cutlass::Array<T, kSize> map(Function function, const cutlass::Array<T, kSize>& first,
                                       const Others&... others) {
  cutlass::Array<T, kSize> result;
  GF_UNROLL
  for (int i = 0; i < kSize; ++i) result[i] = epilogue::map(function, T(first[i]), T(others[i])...);
  return result;
}

template <int kId>
class Functors {
  static_assert(math::Defined<kId>,
                "gf::Epilogue: no activation has this name. docs/activations.md lists the names; "
                "write them in lower case, and for gelu choose gelu_erf or gelu_tanh.");
  using Definition = math::Definition<kId>;
  static constexpr int kParamCount = param_count(Definition::kInfo);

 public:
  // The activation's parameters, in order: {7, 1.702f, 1}. Those left out take their defaults.
  class Arguments {
   public:
    GF_INLINE Arguments() { set<0>(); }

    template <class... Values, class = std::enable_if_t<(std::is_arithmetic_v<Values> && ...)>>
    GF_INLINE Arguments(Values... values) {
      static_assert(sizeof...(Values) <= kParamCount,
                    "gf::Epilogue: more values were given than this activation has parameters.");
      set<0>(values...);
    }

    // False if a parameter is out of its range, or has no default and was left out.
    GF_INLINE bool valid() const { return kParamCount == 0 || valid_; }

   private:
    friend Functors;

    template <int kIndex>
    GF_INLINE void set() {
      if constexpr (kIndex < kParamCount) {
        constexpr float kDefault = Definition::kInfo.params[kIndex].default_value;
        set<kIndex>(kDefault);
      }
    }

    template <int kIndex, class... Rest>
    GF_INLINE void set(float value, Rest... rest) {
      constexpr float kLowest = Definition::kInfo.params[kIndex].lowest;
      constexpr float kHighest = Definition::kInfo.params[kIndex].highest;
      params_.values[kIndex] = value;
      valid_ = valid_ && value >= kLowest && value <= kHighest;
      set<kIndex + 1>(rest...);
    }

    Params params_ = {};
    bool valid_ = true;
  };

 private:
  enum class Result { kValue, kDgate, kDup };

  // CUTLASS never asks whether arguments are valid, and a formula's comparisons can hide a bad one.
  template <Result kResult>
  static GF_INLINE float evaluate(const Arguments& arguments, float dy, float gate, float up) {
    const float y = math::forward<Definition>(gate, up, arguments.params_);
    const math::Gradients d = math::backward<Definition>(dy, gate, up, arguments.params_);
    const float result = kResult == Result::kValue   ? y
                         : kResult == Result::kDgate ? d.dgate
                                                     : d.dup;
    return arguments.valid() ? result : gatefuse::kNan;
  }

  // It takes T so that the check waits until an ungated functor is used.
  template <class T>
  struct Ungated {
    static_assert(sizeof(T) != 0 && std::is_base_of_v<math::LinearUp, Definition>,
                  "gf::Epilogue: this activation also transforms up, so it has no ungated form. "
                  "Use Gated, GatedDgate or GatedDup in an Sm90Compute node.");
  };

 public:
  // f(z)
  template <class T>
  struct Forward : Ungated<T> {
    using Arguments = Functors::Arguments;

    GF_INLINE T operator()(const T& z, const Arguments& arguments = {}) const {
      return epilogue::map([&](float x) { return evaluate<Result::kValue>(arguments, 1, x, 1); },
                           z);
    }
  };

  // dy * f'(z)
  template <class T>
  struct Backward : Ungated<T> {
    using Arguments = Functors::Arguments;

    GF_INLINE T operator()(const T& dy, const T& z, const Arguments& arguments = {}) const {
      return epilogue::map([&](auto... x) { return evaluate<Result::kDgate>(arguments, x..., 1); },
                           dy, z);
    }
  };

  // f(gate) * v(up)
  template <class T>
  struct Gated {
    using Arguments = Functors::Arguments;

    GF_INLINE T operator()(const T& gate, const T& up, const Arguments& arguments = {}) const {
      return epilogue::map([&](auto... x) { return evaluate<Result::kValue>(arguments, 1, x...); },
                           gate, up);
    }
  };

  // dy * f'(gate) * v(up)
  template <class T>
  struct GatedDgate {
    using Arguments = Functors::Arguments;

    GF_INLINE T operator()(const T& dy, const T& gate, const T& up,
                           const Arguments& arguments = {}) const {
      return epilogue::map([&](auto... x) { return evaluate<Result::kDgate>(arguments, x...); }, dy,
                           gate, up);
    }
  };

  // dy * f(gate) * v'(up)
  template <class T>
  struct GatedDup {
    using Arguments = Functors::Arguments;

    GF_INLINE T operator()(const T& dy, const T& gate, const T& up,
                           const Arguments& arguments = {}) const {
      return epilogue::map([&](auto... x) { return evaluate<Result::kDup>(arguments, x...); }, dy,
                           gate, up);
    }
  };
};

}  // namespace gatefuse::epilogue

namespace gf {

// The id of the activation with this lower-case name or alias. Epilogue does not take the name
// itself, because nvcc 13.0 writes broken host code for string template arguments.
consteval int activation_id(const char* name) { return gatefuse::epilogue::find_id(name); }

template <int kId>
using Epilogue = gatefuse::epilogue::Functors<kId>;

}  // namespace gf
