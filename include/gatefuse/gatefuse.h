/* The C ABI of gatefuse: gated activations y = f(gate) * v(up), forward and backward.
 *
 * Tensors are borrowed. A call runs on their device, never allocates or synchronizes, and checks
 * everything before it writes anything. Every function is thread-safe.
 *
 * Structs that start with `struct_size` only ever grow. Zero one, set that field to its size, and
 * fill in what you need: zero always means the default. */
#ifndef GATEFUSE_GATEFUSE_H_
#define GATEFUSE_GATEFUSE_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GF_API __attribute__((visibility("default")))

enum { GF_MAX_RANK = 16, GF_MAX_PARAMS = 4 };

typedef enum gf_status {
  GF_OK = 0,
  GF_INVALID_ARGUMENT = 1,
  GF_UNSUPPORTED = 2,
  GF_BACKEND_UNAVAILABLE = 3,
  GF_WORKSPACE_TOO_SMALL = 4,
  GF_DEVICE_ERROR = 5,
  GF_INTERNAL_ERROR = 6
} gf_status;

/* Why this thread's latest failed call failed. Valid until its next one. */
GF_API const char* gf_last_error(void);

GF_API const char* gf_version(void);

/* An activation and its parameters, in the order of gf_activation_info. Those past `param_count`
 * take their defaults. */
typedef struct gf_activation {
  int32_t id;
  int32_t param_count;
  float params[GF_MAX_PARAMS];
} gf_activation;

typedef struct gf_param_info {
  const char* name;
  const char* rule; /* the range below, in words */
  float lowest;
  float highest;
  float default_value; /* NaN if the caller must give one */
} gf_param_info;

typedef struct gf_activation_info {
  size_t struct_size;
  const char* name;
  const char* aliases;      /* separated by spaces */
  const char* gate_formula; /* f(x) */
  const char* up_formula;   /* v(x); NULL if it is x, and then the activation also works ungated */
  const gf_param_info* params;
  int32_t param_count;
  int32_t id;
} gf_activation_info;

GF_API int32_t gf_activation_count(void);

/* Describes the activation at `index`, from 0 to gf_activation_count() - 1. */
GF_API gf_status gf_activation_describe(int32_t index, gf_activation_info* info);

/* Looks up a name or an alias, in any letter case. */
GF_API gf_status gf_activation_find(const char* name, int32_t* id);

/* Where output column j finds its gate and up. H is the output's width. */
typedef enum gf_layout {
  GF_LAYOUT_SPLIT = 0,   /* gate[j] and up[j], in two tensors */
  GF_LAYOUT_HALVES = 1,  /* j and H + j */
  GF_LAYOUT_SWAPPED = 2, /* H + j and j */
  GF_LAYOUT_PAIRS = 3,   /* 2j and 2j + 1 */
  GF_LAYOUT_BLOCKS = 4,  /* `block_size` gates, then as many ups, and so on */
  GF_LAYOUT_UNGATED = 5  /* y = f(gate); there is no up */
} gf_layout;

typedef struct gf_options {
  size_t struct_size;
  gf_activation activation;
  int64_t layout; /* a gf_layout */
  int64_t block_size;
} gf_options;

/* `data` may be exactly the memory of an input. Any other overlap is refused. */
typedef struct gf_output {
  size_t struct_size;
  const DLTensor* data;
} gf_output;

/* Calls task(task_state, i) once for each i in [0, count), on any threads, and then returns. */
typedef void (*gf_parallel_for)(void* state, int32_t count,
                                void (*task)(void* task_state, int32_t i), void* task_state);

/* How a call runs; it never changes the result. NULL gives the defaults. */
typedef struct gf_context {
  size_t struct_size;
  void* stream;                 /* CUDA: a cudaStream_t */
  gf_parallel_for parallel_for; /* CPU: the caller's threads, in place of the library's pool */
  void* parallel_for_state;
  int32_t threads;     /* CPU: at most this many; by default, one for each available core */
  int32_t disable_pdl; /* CUDA: non-zero turns programmatic dependent launch off */
} gf_context;

/* y = f(gate) * v(up). Each tensor is F32, F16 or BF16, with any strides. With a layout other than
 * GF_LAYOUT_SPLIT, `up` is NULL. */
GF_API gf_status gf_forward(const DLTensor* gate, const DLTensor* up, const gf_output* y,
                            const gf_options* options, const gf_context* context);

/* The gradients of gf_forward. `dgate` has the shape and layout of `gate`, so it holds both
 * gradients of a packed input. `dup` is NULL exactly when `up` is. */
GF_API gf_status gf_backward(const DLTensor* dy, const DLTensor* gate, const DLTensor* up,
                             const gf_output* dgate, const gf_output* dup,
                             const gf_options* options, const gf_context* context);

/* Loads the back end of a DLDeviceType and describes it in one line, or says why it cannot run. */
GF_API gf_status gf_backend_info(int32_t device_type, const char** description);

#ifdef __cplusplus
}
#endif

#endif /* GATEFUSE_GATEFUSE_H_ */
