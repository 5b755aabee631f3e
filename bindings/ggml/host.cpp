#include "host.hpp"

#include <dlfcn.h>
#include <ggml-backend-impl.h>

#include <array>
#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>

namespace gatefuse::ggml {
namespace {

constexpr std::string_view kVersion = GATEFUSE_GGML_VERSION;
constexpr const char* kCommit = GATEFUSE_GGML_COMMIT;  // empty if the source was not in git

std::string describe(std::string_view version, std::string_view commit) {
  const std::string name = "ggml " + std::string(version);
  return commit.empty() ? name : name + " (commit " + std::string(commit.substr(0, 7)) + ")";
}

[[noreturn]] void mismatch(const std::string& host) {
  throw std::runtime_error("it was built for " + describe(kVersion, kCommit) +
                           ", but this program " + host +
                           ". Configure and build both from one source; see GGML_SOURCE_DIR.");
}

template <class Function>
Function* require(const Library& library, const char* name) {
  auto* const function = library.find<Function>(name);
  if (function == nullptr) mismatch(std::string("has a ggml without ") + name);
  return function;
}

#define GF_HOST(function) require<decltype(function)>(library, #function)

void check_version(const Library& library) {
  if (library.find<void()>("ggml_init") == nullptr) {
    throw std::runtime_error(
        "this program does not export ggml's functions. Build it with BUILD_SHARED_LIBS=ON.");
  }
  const std::string_view version = GF_HOST(ggml_version)();
  std::string_view commit = GF_HOST(ggml_commit)();
  commit = commit == "unknown" ? "" : commit.substr(0, commit.find("-dirty"));
  // One version spans many commits, and any of them may change the interface.
  const bool commits_agree = *kCommit == '\0' || std::string_view(kCommit).starts_with(commit);
  if (version != kVersion || !commits_agree) mismatch("has " + describe(version, commit));
}

// Has the host build a node, and reads it with our headers.
bool nodes_agree(const Library& library) {
  alignas(GGML_MEM_ALIGN) std::array<std::byte, 16 * sizeof(ggml_tensor)> memory{};
  const auto free_context = GF_HOST(ggml_free);
  const auto new_tensor = GF_HOST(ggml_new_tensor_1d);
  const auto glu = GF_HOST(ggml_glu);
  ggml_context* const context = GF_HOST(ggml_init)({memory.size(), memory.data(), false});
  ggml_tensor* const x = new_tensor(context, GGML_TYPE_F32, 6);
  const ggml_tensor& y = *glu(context, x, GGML_GLU_OP_SWIGLU, true);
  free_context(context);  // the tensors are in `memory`
  return y.op == GGML_OP_GLU && y.op_params[1] == 1 && y.ne[0] == 3 && y.src[0] == x &&
         y.data == GF_HOST(ggml_get_data)(&y);
}

// Has the host read the field after each table of functions, which moves if the table changes.
bool tables_agree(const Library& library) {
  // The spare elements are for a host whose structs are larger.
  std::array<ggml_backend_device, 2> devices{};
  std::array<ggml_backend, 2> backends{};
  ggml_backend_reg registry{};
  devices[0].reg = &registry;
  backends[0].device = devices.data();
  return GF_HOST(ggml_backend_dev_backend_reg)(devices.data()) == &registry &&
         GF_HOST(ggml_backend_get_device)(backends.data()) == devices.data();
}

// ggml compares these too, but says so only in a log that many programs turn off.
bool api_versions_agree(const Library& library) {
  return GF_HOST(ggml_backend_reg_count)() == 0 ||
         GF_HOST(ggml_backend_reg_get)(0)->api_version == GGML_BACKEND_API_VERSION;
}

}  // namespace

Library::Library(const void* address) {
  Dl_info info{};
  if (dladdr(address, &info) != 0) handle_ = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  if (handle_ == nullptr) handle_ = dlopen(nullptr, RTLD_LAZY);  // the program itself
}

Library::~Library() { dlclose(handle_); }

void* Library::symbol(const char* name) const { return dlsym(handle_, name); }

Host Host::connect(const Library& library) {
  check_version(library);
  // For sources that have no commit, or were edited since.
  if (!nodes_agree(library)) mismatch("has a variant of it with other GLU nodes");
  if (!tables_agree(library) || !api_versions_agree(library)) {
    mismatch("has a variant of it with another interface for back ends");
  }
  return {
      .cpu_buffer_type = GF_HOST(ggml_backend_cpu_buffer_type),
      .is_host_buffer_type = GF_HOST(ggml_backend_buft_is_host),
      .device_by_type = GF_HOST(ggml_backend_dev_by_type),
      .node_count = GF_HOST(ggml_graph_n_nodes),
      .node = GF_HOST(ggml_graph_node),
      .variant_name = GF_HOST(ggml_glu_op_name),
      .log = require<void(ggml_log_level, const char*, ...)>(library, "ggml_log_internal"),
  };
}

}  // namespace gatefuse::ggml
