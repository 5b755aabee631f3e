// The ggml that loaded this back end.
//
// Its functions are looked up, not linked. The dynamic linker would refuse another ggml with an
// obscure message or load a second one, and cannot see one that was opened with RTLD_LOCAL.
#pragma once

#include <ggml-backend.h>

namespace gatefuse::ggml {

// The library that holds an address, with those that it depends on.
class Library {
 public:
  explicit Library(const void* address);
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;
  ~Library();

  // Null if there is no such function.
  template <class Function>
  Function* find(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  void* handle_ = nullptr;
};

struct Host {
  // Throws, with the reason, unless `library` is the ggml that this back end was built for.
  static Host connect(const Library& library);

  decltype(&ggml_backend_cpu_buffer_type) cpu_buffer_type;
  decltype(&ggml_backend_buft_is_host) is_host_buffer_type;
  decltype(&ggml_backend_dev_by_type) device_by_type;
  decltype(&ggml_graph_n_nodes) node_count;
  decltype(&ggml_graph_node) node;
  decltype(&ggml_glu_op_name) variant_name;
  void (*log)(ggml_log_level level, const char* format, ...);
};

}  // namespace gatefuse::ggml
