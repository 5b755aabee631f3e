#include "verdict.hpp"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <map>

namespace {

std::map<std::string, std::array<int, 2>> counts;

}  // namespace

void require(bool holds, const std::string& rule) {
  if (holds) return;
  std::fprintf(stderr, "failed: %s\nlast error: %s\n", rule.c_str(), gf_last_error());
  std::abort();
}

void forget_last_error() {
  // Only a failure can replace the message. No call of the fuzzer's has this name.
  int32_t id = 0;
  gf_activation_find("\nforgotten", &id);
}

void judge(const char* entry, gf_status status) {
  if (status == GF_OK) return;
  require(
      status == GF_INVALID_ARGUMENT || status == GF_UNSUPPORTED || status == GF_WORKSPACE_TOO_SMALL,
      "a bad call is the caller's fault, not the library's");
  const std::string message = gf_last_error();
  require(message.starts_with(std::string(entry) + ": ") && message.ends_with('.') &&
              message.find('\n') == std::string::npos,
          "a refusal leaves a whole message of its own");
}

void count(const char* entry, gf_status status) { ++counts[entry][status == GF_OK ? 0 : 1]; }

bool report_counts() {
  bool balanced = true;
  for (const auto& [entry, outcomes] : counts) {
    const auto [ran, refused] = outcomes;
    std::fprintf(stderr, "%-24s %8d ran %8d refused\n", entry.c_str(), ran, refused);
    balanced &= ran > refused / 100 && refused > ran / 100;
  }
  return balanced;
}
