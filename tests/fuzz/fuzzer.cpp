// Makes a call, spoils it a little, and holds the library to its promises: a plan gives the status
// of the real call, a refusal writes nothing, and a call that runs writes only its outputs.

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "choose.hpp"
#include "queries.hpp"
#include "spoil.hpp"
#include "verdict.hpp"

namespace {

constexpr size_t kMostWorkspaceBytes = size_t{64} << 20;
constexpr uint8_t kDirty = 0x7F;

// From here on, reading a struct past its struct_size is an error.
void fence_structs(DescribedCall& call) {
  for (std::vector<std::byte>& room : call.structs) {
    size_t size = 0;
    std::memcpy(&size, room.data(), sizeof(size));
    size = (std::clamp(size, sizeof(size), room.size()) + 7) / 8 * 8;  // whole fields
    ASAN_POISON_MEMORY_REGION(room.data() + size, room.size() - size);
  }
}

// What only the real call can know.
bool blames_addresses(const std::string& message) {
  const auto has = [&](const char* words) { return message.find(words) != std::string::npos; };
  return (has(" overlaps ") && !has(" overlaps itself")) || has(".data is null, but") ||
         has("outside the address space");
}

bool shares_a_tensor(const Fields& fields) {
  return std::ranges::any_of(fields.tensors, [&](const TensorField& field) {
    return field.tensor() != nullptr &&
           std::ranges::count(fields.tensors, field.tensor(), &TensorField::tensor) > 1;
  });
}

bool operator==(const gf_plan& a, const gf_plan& b) { return std::memcmp(&a, &b, sizeof(a)) == 0; }

gf_status checked_plan(DescribedCall& call, const Memory& memory, gf_plan& plan) {
  const gf_plan blank = plan;
  forget_last_error();
  const gf_status status = call.plan(plan);
  judge(kEntryNames[static_cast<int>(call.entry)], status);
  require(status == GF_OK || plan == blank, "a refused plan is not filled in");

  std::vector<void*> addresses;
  for (OwnedTensor& tensor : call.tensors) {
    addresses.push_back(tensor.data);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    tensor.data = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor.data) % 16);
  }
  gf_plan bare = blank;
  require(call.plan(bare) == status && bare == plan, "a plan takes only alignment from addresses");
  for (size_t i = 0; i < addresses.size(); ++i) call.tensors[i].data = addresses[i];
  require(memory.unchanged(), "a plan writes to no tensor");
  return status;
}

// Returns whether the workspace is a wrong one.
bool spoil_workspace(Choices& choices, gf_context& context) {
  if (context.workspace_bytes == 0 || !choices.one_in(12)) return false;
  switch (choices.below(3)) {
    case 0: context.workspace = nullptr; break;
    case 1: --context.workspace_bytes; break;
    default: context.workspace = static_cast<std::byte*>(context.workspace) + 8;
  }
  return true;
}

void fuzz_call(Choices& choices) {
  const int spoilings = choices.below(4);
  const uint8_t seed = choices.byte();
  DescribedCall call(choose_description(choices));
  choose_settings(choices, call);
  Placements placements;
  for (int i = 0; i < spoilings; ++i) spoil(choices, call, placements);
  if (choices.one_in(32)) call.context = nullptr;
  Memory memory(call, placements, seed);
  const Fields fields(call);
  fence_structs(call);

  const bool can_plan = call.context != nullptr && call.context->struct_size >= sizeof(gf_context);
  gf_plan plan{sizeof(gf_plan)};
  const gf_status planned = can_plan ? checked_plan(call, memory, plan) : GF_OK;
  const std::string plan_message = gf_last_error();
  if (memory.is_real() && plan.workspace_bytes > kMostWorkspaceBytes) return;
  std::vector<uint8_t> workspace(memory.is_real() ? plan.workspace_bytes : 0, kDirty);
  bool bad_workspace = false;
  if (can_plan) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    call.context->workspace = memory.is_real() ? workspace.data() : reinterpret_cast<void*>(4096);
    call.context->workspace_bytes = plan.workspace_bytes;
    bad_workspace = spoil_workspace(choices, *call.context);
  }

  const char* const entry = kEntryNames[static_cast<int>(call.entry)];
  forget_last_error();
  const gf_status status = call.submit();
  judge(entry, status);
  if (memory.is_real()) count(entry, status);
  if (status == GF_OK) {
    const char* const fault = memory.fault_after_running(fields);
    require(fault == nullptr, fault != nullptr ? fault : "");
  } else {
    require(memory.unchanged() && workspace == std::vector(workspace.size(), kDirty),
            "a refused call writes nothing");
  }

  const bool may_collide = !placements.empty() || !memory.is_real() || shares_a_tensor(fields);
  if (bad_workspace) {
    require(status != GF_OK, "a wrong workspace is refused");
  } else if (planned != GF_OK && status == GF_WORKSPACE_TOO_SMALL) {
    // A refused plan names no workspace, and only one check comes after the workspace's.
    require(plan_message.find(" overlaps itself") != std::string::npos,
            "a plan refuses no right call");
  } else if (can_plan && !(status != GF_OK && may_collide && blames_addresses(gf_last_error()))) {
    require(status == planned, "a plan gives the status of the real call");
  }
}

void check_reach() {
  if (report_counts() || std::getenv("GATEFUSE_FUZZ_CHECK_REACH") == nullptr) return;
  std::fputs("failed: an entry hardly ever ran, or hardly ever refused\n", stderr);
  std::_Exit(1);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  [[maybe_unused]] static const int kRegistered = std::atexit(check_reach);
  Choices choices({data, size});
  choices.one_in(32) ? fuzz_query(choices) : fuzz_call(choices);
  return 0;
}
