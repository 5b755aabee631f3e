/* SwiGLU on one packed row, through the C ABI. */

#include <gatefuse/gatefuse.h>
#include <stdio.h>

int main(void) {
  float x_values[4] = {1, 2, 3, 4}; /* two gates, then two ups */
  float y_values[2];
  int64_t x_shape[1] = {4};
  int64_t y_shape[1] = {2};
  const DLTensor x = {x_values, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, x_shape, NULL, 0};
  const DLTensor y = {y_values, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, y_shape, NULL, 0};

  const gf_output output = {.struct_size = sizeof(gf_output), .data = &y};
  gf_options options = {.struct_size = sizeof(gf_options), .layout = GF_LAYOUT_HALVES};
  if (gf_activation_find("swiglu", &options.activation.id) != GF_OK ||
      gf_forward(&x, NULL, &output, &options, NULL) != GF_OK) {
    fprintf(stderr, "%s\n", gf_last_error());
    return 1;
  }
  printf("%g %g\n", y_values[0], y_values[1]);
  return 0;
}
