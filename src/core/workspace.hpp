// The caller's scratch memory.
#pragma once

#include "core/ledger.hpp"

namespace gatefuse {

// Hands out aligned pieces. With a null base it only counts their bytes.
class Arena {
 public:
  explicit Arena(std::byte* base) : base_(base) {}

  template <class T>
  void take(T*& pointer, size_t count) {
    pointer = base_ != nullptr ? reinterpret_cast<T*>(base_ + used_) : nullptr;
    used_ += round_up<size_t>(count * sizeof(T), 16);
  }

  [[nodiscard]] size_t used() const { return used_; }

 private:
  std::byte* base_;
  size_t used_ = 0;
};

inline std::byte* read_workspace(const gf_context& context, size_t needed, Ledger& ledger) {
  if (needed == 0) return nullptr;
  const size_t given = context.workspace != nullptr ? context.workspace_bytes : 0;
  if (given < needed) {
    fail(GF_WORKSPACE_TOO_SMALL, "context.workspace has ", given, " bytes, but this call needs ",
         needed, ". Ask beforehand with context.plan.");
  }
  if (reinterpret_cast<uintptr_t>(context.workspace) % 16 != 0) {
    refuse("context.workspace starts at ", context.workspace, "; it must be a multiple of 16.");
  }
  const auto bytes = static_cast<int64_t>(needed);
  auto* const data = static_cast<std::byte*>(context.workspace);
  ledger.add_output({"workspace", data, Dtype::kInt8, bytes, {1, {bytes}}, {1}});
  return data;
}

}  // namespace gatefuse
