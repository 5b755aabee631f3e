// SiTU-GLU, which ggml lacks, as a node of a ggml graph.

#include <ggml-cpu.h>

#include <cstdio>
#include <gatefuse/ggml.hpp>
#include <numeric>

int main() try {
  ggml_context* const context = ggml_init({size_t{1} << 20, nullptr, false});
  ggml_tensor* const x = ggml_new_tensor_1d(context, GGML_TYPE_F32, 4);
  float* const x_values = ggml_get_data_f32(x);
  std::iota(x_values, x_values + 4, 1.0f);  // two gates, then two ups

  ggml_tensor* const y = gf::ggml::glu(context, x, {"situ", {4, 25}}, GF_LAYOUT_HALVES);

  ggml_cgraph* const graph = ggml_new_graph(context);
  ggml_build_forward_expand(graph, y);
  if (ggml_graph_compute_with_ctx(context, graph, 2) != GGML_STATUS_SUCCESS) return 1;
  std::printf("%g %g\n", ggml_get_data_f32(y)[0], ggml_get_data_f32(y)[1]);
  ggml_free(context);
} catch (const gf::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
