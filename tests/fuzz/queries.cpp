#include "queries.hpp"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <vector>

#include "verdict.hpp"

namespace {

void conclude(const char* entry, gf_status status, bool wrote) {
  judge(entry, status);
  count(entry, status);
  require(wrote == (status == GF_OK), "a query answers exactly when it succeeds");
}

void describe(Choices& choices) {
  const size_t size = choices.one_in(4) ? choices.edge_value(0) : 8 * choices.below(12);
  std::vector<char> info(std::clamp<size_t>(size, sizeof(size), 4096), 'x');
  std::memcpy(info.data(), &size, sizeof(size));
  const std::vector<char> before = info;
  const auto index = static_cast<int32_t>(choices.edge_value(gf_activation_count()));
  const gf_status status = gf_activation_describe(
      index, choices.one_in(8) ? nullptr : reinterpret_cast<gf_activation_info*>(info.data()));
  // The smallest struct has no room for an answer.
  conclude("gf_activation_describe", status, info != before || (size == 8 && status == GF_OK));
}

void find(Choices& choices) {
  gf_activation_info info{sizeof(info)};
  gf_activation_describe(choices.below(gf_activation_count()), &info);
  std::string name = choices.among({info.name, info.aliases, "geglu", ""});
  if (choices.one_in(3)) name.resize(choices.among({1, 4, 64, 2000}), 'a');
  if (choices.one_in(3) && !name.empty()) name[choices.below(name.size())] = choices.byte() | 0x20;
  if (choices.one_in(3) && !name.empty()) name[0] = std::toupper(static_cast<uint8_t>(name[0]));
  const std::vector<char> exact(name.c_str(), name.c_str() + name.size() + 1);
  const char* const given = choices.one_in(8) ? nullptr : exact.data();
  int32_t id = -1;
  const gf_status status = gf_activation_find(given, choices.one_in(8) ? nullptr : &id);
  conclude("gf_activation_find", status, id != -1);
}

void backend_info(Choices& choices) {
  const auto type = static_cast<int32_t>(choices.edge_value(kDLCPU));
  const char* description = nullptr;
  const gf_status status = gf_backend_info(type, choices.one_in(8) ? nullptr : &description);
  conclude("gf_backend_info", status, description != nullptr && std::strlen(description) > 0);
  require(std::strlen(gf_version()) > 0, "there is a version");
}

}  // namespace

void fuzz_query(Choices& choices) {
  forget_last_error();
  choices.among({describe, find, backend_info})(choices);
}
