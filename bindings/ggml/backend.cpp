// What ggml sees: one accelerator device that shares the CPU's buffers, so nothing is copied.

#include <ggml-backend-impl.h>

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "glu.hpp"
#include "host.hpp"
#include "team.hpp"

namespace gatefuse::ggml {
namespace {

constexpr const char* kName = "gatefuse";

bool wants_all_nodes() {
  const char* const given = std::getenv("GATEFUSE_GGML_NODES");
  const std::string nodes = given != nullptr && *given != '\0' ? given : "faster";
  if (nodes == "all" || nodes == "faster") return nodes == "all";
  throw std::runtime_error("GATEFUSE_GGML_NODES is \"" + nodes + "\"; it must be faster or all.");
}

std::string describe_device() {
  const char* target = nullptr;
  gf::check(gf_backend_info(kDLCPU, &target));
  return std::string("gatefuse ") + gf_version() + ", " + target;
}

struct Plugin {
  explicit Plugin(const Library& library) : host(Host::connect(library)), glu(host) {}

  Host host;
  Glu glu;
  bool all_nodes = wants_all_nodes();
  std::string description = describe_device();
};

std::optional<Plugin> plugin;  // set when ggml loads us

bool computes_nothing(const ggml_tensor& node) {
  return node.op == GGML_OP_NONE || node.op == GGML_OP_VIEW || node.op == GGML_OP_RESHAPE ||
         node.op == GGML_OP_PERMUTE || node.op == GGML_OP_TRANSPOSE;
}

struct Backend {
  static Backend& of(ggml_backend_t handle) { return *static_cast<Backend*>(handle->context); }

  ggml_backend handle;
  Team team;
  ggml_abort_callback should_abort = nullptr;
  void* abort_state = nullptr;
  long long nodes_run = 0;
};

ggml_status compute(ggml_backend_t handle, ggml_cgraph* graph) {
  Backend& backend = Backend::of(handle);
  const Host& host = plugin->host;
  for (int index = 0; index < host.node_count(graph); ++index) {
    const ggml_tensor& node = *host.node(graph, index);
    if (computes_nothing(node) || (node.flags & GGML_TENSOR_FLAG_COMPUTE) == 0) continue;
    try {
      plugin->glu.run(node, backend.team);
    } catch (const std::exception& error) {
      host.log(GGML_LOG_LEVEL_ERROR, "gatefuse: cannot run the node \"%s\": %s\n", node.name,
               error.what());
      return GGML_STATUS_FAILED;
    }
    ++backend.nodes_run;
    if (backend.should_abort != nullptr && backend.should_abort(backend.abort_state)) {
      return GGML_STATUS_ABORTED;
    }
  }
  return GGML_STATUS_SUCCESS;
}

void free_backend(ggml_backend_t handle) {
  const Backend* const backend = &Backend::of(handle);
  plugin->host.log(GGML_LOG_LEVEL_INFO, "gatefuse: ran %lld GLU nodes\n", backend->nodes_run);
  delete backend;
}

ggml_backend_t new_backend(ggml_backend_dev_t device, const char* params) {
  if (params != nullptr && *params != '\0') {
    plugin->host.log(GGML_LOG_LEVEL_ERROR,
                     "gatefuse: params is \"%s\", but this device takes none.\n", params);
    return nullptr;
  }
  static ggml_guid guid = {0x67, 0x66, 0x9c, 0x41, 0xe2, 0x5d, 0x4b, 0x07,
                           0xa8, 0x3e, 0x16, 0xd0, 0x72, 0xbf, 0x59, 0xc4};
  const ggml_backend_i functions{.get_name = [](ggml_backend_t) { return kName; },
                                 .free = free_backend,
                                 .graph_compute = compute};
  auto* const backend = new (std::nothrow)
      Backend{{.guid = &guid, .iface = functions, .device = device}, Team(plugin->host)};
  if (backend == nullptr) return nullptr;
  backend->handle.context = backend;
  return &backend->handle;
}

void set_threads(ggml_backend_t handle, int threads) { Backend::of(handle).team.resize(threads); }

void set_abort_callback(ggml_backend_t handle, ggml_abort_callback callback, void* state) {
  Backend::of(handle).should_abort = callback;
  Backend::of(handle).abort_state = state;
}

void* find_extension(ggml_backend_reg_t /*registry*/, const char* given) {
  const std::string_view name = given;
  if (name == "ggml_backend_set_n_threads") return reinterpret_cast<void*>(set_threads);
  if (name == "ggml_backend_set_abort_callback") return reinterpret_cast<void*>(set_abort_callback);
  return nullptr;
}

bool takes(ggml_backend_dev_t /*device*/, const ggml_tensor* node) {
  if (node->op != GGML_OP_GLU) return computes_nothing(*node);
  return plugin->glu.can_run(*node) && (plugin->all_nodes || plugin->glu.is_faster(*node));
}

void get_properties(ggml_backend_dev_t /*device*/, ggml_backend_dev_props* properties) {
  *properties = {.name = kName,
                 .description = plugin->description.c_str(),
                 .type = GGML_BACKEND_DEVICE_TYPE_ACCEL};
}

constexpr ggml_backend_device_i kDeviceFunctions{
    .get_name = [](ggml_backend_dev_t) { return kName; },
    .get_description = [](ggml_backend_dev_t) { return plugin->description.c_str(); },
    .get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = 0; },
    .get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; },
    .get_props = get_properties,
    .init_backend = new_backend,
    .get_buffer_type = [](ggml_backend_dev_t) { return plugin->host.cpu_buffer_type(); },
    .supports_op = takes,
    .supports_buft =
        [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
          return plugin->host.is_host_buffer_type(type);
        },
};

ggml_backend_dev_t get_device(ggml_backend_reg_t registry, size_t /*index*/) {
  static ggml_backend_device device{.iface = kDeviceFunctions, .reg = registry};
  return &device;
}

ggml_backend_reg registry{
    .api_version = GGML_BACKEND_API_VERSION,
    .iface = {.get_name = [](ggml_backend_reg_t) { return kName; },
              .get_device_count = [](ggml_backend_reg_t) -> size_t { return 1; },
              .get_device = get_device,
              .get_proc_address = find_extension},
};

}  // namespace
}  // namespace gatefuse::ggml

// ggml's loader calls this, so the return address tells which ggml is the host.
extern "C" GF_API ggml_backend_reg_t ggml_backend_init() {
  using namespace gatefuse::ggml;
  try {
    const Plugin checked{Library(__builtin_return_address(0))};
    if (!plugin) plugin = checked;  // a second load must not disturb running graphs
    return &registry;
  } catch (const std::exception& error) {
    // Not through ggml's log, which may be off, and whose interface we cannot trust here.
    std::fprintf(stderr, "gatefuse: the ggml back end is not in use: %s\n", error.what());
    return nullptr;
  }
}
