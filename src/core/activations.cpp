#include "core/activations.hpp"

#include <strings.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <type_traits>

#include "core/error.hpp"
#include "gatefuse/math/scalar.hpp"

namespace gatefuse {
namespace {

template <int kId>
constexpr size_t kCountFrom = 1 + kCountFrom<math::kNextId<kId>>;
template <>
constexpr size_t kCountFrom<0> = 0;

template <int kId>
constexpr void describe_from(gf_activation_info* info) {
  using Definition = math::Definition<kId>;
  constexpr const Info& kInfo = Definition::kInfo;
  static_assert(std::is_base_of_v<math::LinearUp, Definition> == (kInfo.up == nullptr),
                "Either derive from LinearUp, or give the formula of v in Info::up.");
  const auto param_count = std::count_if(std::begin(kInfo.params), std::end(kInfo.params),
                                         [](const gf_param_info& p) { return p.name != nullptr; });
  *info = {sizeof(gf_activation_info),
           kInfo.name,
           kInfo.aliases,
           kInfo.gate,
           kInfo.up,
           kInfo.params,
           static_cast<int32_t>(param_count),
           kId};
  if constexpr (math::kNextId<kId> != 0) describe_from<math::kNextId<kId>>(info + 1);
}

// Made by the compiler: a list made on first use has a lock, which a fork could leave held.
constexpr auto kActivations = [] {
  std::array<gf_activation_info, kCountFrom<1>> list{};
  describe_from<1>(list.data());
  return list;
}();

bool has_word(std::string_view words, std::string_view wanted) {
  for (size_t start = 0; start < words.size();) {
    const size_t end = std::min(words.find(' ', start), words.size());
    if (end - start == wanted.size() &&
        strncasecmp(words.data() + start, wanted.data(), wanted.size()) == 0) {
      return true;
    }
    start = end + 1;
  }
  return false;
}

std::string names_starting_with(std::string_view prefix) {
  std::string names;
  for (const gf_activation_info& info : activations()) {
    if (!std::string_view(info.name).starts_with(prefix)) continue;
    if (!names.empty()) names += ", ";
    names += info.name;
  }
  return names;
}

}  // namespace

std::span<const gf_activation_info> activations() { return kActivations; }

const gf_activation_info& find_activation(std::string_view name) {
  for (const gf_activation_info& info : activations()) {
    if (has_word(info.name, name) || has_word(info.aliases, name)) return info;
  }
  if (has_word("gelu geglu", name)) {
    refuse("the activation \"", name, "\" means different functions in different libraries. ",
           "Choose one of ", names_starting_with("gelu"), ".");
  }
  constexpr size_t kMostQuoted = 64;  // so that the choices fit in the message
  refuse("there is no activation \"", name.substr(0, kMostQuoted),
         name.size() > kMostQuoted ? "..." : "", "\". Choose one of ", names_starting_with(""),
         ".");
}

const gf_activation_info& find_activation(int id) {
  for (const gf_activation_info& info : activations()) {
    if (info.id == id) return info;
  }
  refuse("options.activation.id is ", id,
         ", which names no activation. Get an id from gf_activation_find.");
}

Params read_activation(const gf_options& options) {
  const gf_activation& given = options.activation;
  const gf_activation_info& info = find_activation(given.id);
  if (options.layout == GF_LAYOUT_UNGATED && info.up_formula != nullptr) {
    refuse(info.name, " has no ungated form, since it also transforms up. Use it gated.");
  }
  if (given.param_count < 0 || given.param_count > info.param_count) {
    refuse("options.activation.param_count is ", given.param_count, ", but ", info.name, " takes ",
           info.param_count, " parameters.");
  }
  for (int index = given.param_count; index < GF_MAX_PARAMS; ++index) {
    if (given.params[index] != 0) {
      refuse("options.activation.params[", index, "] is ", given.params[index],
             ", but param_count is ", given.param_count, ". Count it, or leave it zero.");
    }
  }
  Params params{};
  for (int index = 0; index < info.param_count; ++index) {
    const gf_param_info& param = info.params[index];
    const bool is_given = index < given.param_count;
    if (!is_given && std::isnan(param.default_value)) {
      refuse(info.name, " needs its parameter ", param.name, ", which has no default. ",
             "Put it in options.activation.params[", index, "].");
    }
    const float value = is_given ? given.params[index] : param.default_value;
    if (!(value >= param.lowest && value <= param.highest)) {
      refuse(param.name, " of ", info.name, " is ", value, "; it must be ", param.rule, ".");
    }
    params.values[index] = value;
  }
  return params;
}

}  // namespace gatefuse
