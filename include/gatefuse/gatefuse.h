/* The C ABI of gatefuse: gated activations y = f(gate) * v(up), forward and backward, with
 * quantized outputs if you wish; the same inside a GEMM; and whole feed-forward layers.
 *
 * Tensors are borrowed. A call runs on their device, never allocates or synchronizes, and checks
 * everything before it writes anything. Every function is thread-safe.
 *
 * Structs that start with `struct_size` only ever grow. Zero one, set that field to its size, and
 * fill in what you need: zero always means the default. */
#ifndef GATEFUSE_GATEFUSE_H_
#define GATEFUSE_GATEFUSE_H_

/* NOLINTBEGIN(modernize-*): this is C */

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
  GF_INTERNAL_ERROR = 6,
  GF_MATMUL_FAILED = 7 /* the context's matmul did not return 0 */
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

/* Which values share a scale. Every scale decodes: value = data * scale * global scale. */
typedef enum gf_recipe {
  GF_RECIPE_TENSOR = 1, /* all of them; there is only a global scale, FP32 */
  GF_RECIPE_TOKEN = 2,  /* a row; FP32 */
  GF_RECIPE_BLOCK = 3,  /* block_rows x block_columns; FP32 */
  GF_RECIPE_MX = 4,     /* 32 of a row; E8M0 */
  GF_RECIPE_NVFP4 = 5   /* 16 of a row; E4M3, and a global scale */
} gf_recipe;

/* Tensors of these have their DLPack type, or uint8. E2M1 has two values in a byte, low first. */
typedef enum gf_format {
  GF_FORMAT_DEFAULT = 0, /* E2M1 for NVFP4, otherwise E4M3 */
  GF_FORMAT_E4M3 = 1,
  GF_FORMAT_E5M2 = 2,
  GF_FORMAT_E2M1 = 3,
  GF_FORMAT_INT8 = 4,
  /* For weights: codes from 0 to 15 that stand for code - zero point, two in a byte, low first. */
  GF_FORMAT_INT4 = 5,
  GF_FORMAT_CODEBOOK = 6 /* for weights: see gf_codebook */
} gf_format;

typedef enum gf_scale_rounding {
  GF_ROUND_DEFAULT = 0,  /* up to a power of two for MX; otherwise to nearest */
  GF_ROUND_POW2_UP = 1,  /* up to a power of two */
  GF_ROUND_OCP_FLOOR = 2 /* MX only: the OCP rule, under which the largest values may saturate */
} gf_scale_rounding;

/* The dense storage of the scales of `lines` rows with `groups` scales each. up(n, k) rounds n up
 * to a multiple of k, and padding is written as zero. */
typedef enum gf_scale_layout {
  GF_SCALES_COMPACT = 0,  /* [lines, groups] */
  GF_SCALES_MN_MAJOR = 1, /* [groups, up(lines, 4)] */
  GF_SCALES_PACKED_UE8M0 =
      2,                  /* int32 [up(groups, 4) / 4, up(lines, 4)], an exponent in each byte */
  GF_SCALES_SWIZZLED = 3, /* [up(lines, 128), up(groups, 4)], in tiles of 128 x 4 */
  GF_SCALES_PADDED = 4,   /* [lines, up(groups, 4)] */
  /* With row_offsets: each expert's scales are padded and swizzled by themselves, and follow those
   * of the expert before. Row-wise they are stored in [lines + 128 * experts, up(groups, 4)], and
   * column-wise in [up(lines, 128), groups + 4 * experts]. */
  GF_SCALES_GROUPED_SWIZZLED = 5
} gf_scale_layout;

typedef struct gf_quant {
  size_t struct_size;
  int32_t recipe;         /* a gf_recipe */
  int32_t format;         /* a gf_format */
  int32_t scale_rounding; /* a gf_scale_rounding */
  int32_t scale_layout;   /* a gf_scale_layout */
  /* GF_RECIPE_BLOCK: 1 x 128 by default, 1 x 64 or 128 x 128. Weights may also have 1 x any power
   * of two from 32 up. */
  int32_t block_rows;
  int32_t block_columns;
  float min_scale; /* the floor of FP32 scales found from the data; by default 2^-126 */
  /* Results are rounded to this float type before they are quantized; float32 leaves them as they
   * are. By default it is the type that the inputs share, or else float32. */
  DLDataType round_to;
} gf_quant;

/* bitsandbytes' NF4 and FP4, which the layers and gf_dequantize read. A byte has two codes, high
 * first. The recipe is GF_RECIPE_BLOCK, whose blocks run on from one row into the next, and `scale`
 * is a vector with a float32 for each block. These tensors are all dense float32. */
typedef struct gf_codebook {
  size_t struct_size;
  const DLTensor* values; /* [16]: what each code stands for */
  /* Double quantization has all of these three. `scale` is then uint8, and block i has the scale
   * scale_values[scale[i]] * scale_factors[i / 256] + scale_offset. */
  const DLTensor* scale_values;
  const DLTensor* scale_factors;
  const DLTensor* scale_offset;
} gf_codebook;

/* The scales of an input that arrives quantized. Those of weights may take more forms, such as
 * 16-bit floats or a global scale for each expert: see docs/weights.md. */
typedef struct gf_scales {
  size_t struct_size;
  const gf_quant* quant;
  const DLTensor* scale;
  const DLTensor* global_scale;
  int64_t columnwise; /* gf_dequantize only: non-zero for what was a gf_output's columnwise_data */
  /* GF_FORMAT_INT4: uint8 in the shape of `scale`, or int32 that each hold those of eight rows, low
   * first. Without it, every zero point is 8. */
  const DLTensor* zero_point;
  const gf_codebook* codebook;
} gf_scales;

/* Without `quant` there is only `data`, which may be exactly the memory of an input. Any other
 * overlap is refused. With it there is `data`, `columnwise_data` or both, each with its scales. */
typedef struct gf_output {
  size_t struct_size;
  const DLTensor* data;
  const gf_quant* quant;
  const DLTensor* scale;
  const DLTensor* columnwise_data; /* the transpose, quantized along its own rows */
  const DLTensor* columnwise_scale;
  /* These three are single float32 values, on the device. */
  const DLTensor* global_scale; /* written, for GF_RECIPE_TENSOR and GF_RECIPE_NVFP4 */
  const DLTensor* given_scale;  /* read as the global scale, which is otherwise found */
  const DLTensor* amax;         /* raised to the largest magnitude that was quantized */
  const DLTensor* zero_point;   /* GF_FORMAT_INT4: uint8 in the shape of `scale`, if it is wanted */
} gf_output;

/* Every tensor here is optional. All axes of a tensor but the last count as its rows. */
typedef struct gf_options {
  size_t struct_size;
  gf_activation activation;
  int64_t layout; /* a gf_layout */
  int64_t block_size;

  const gf_scales* gate_scales;
  const gf_scales* up_scales;
  const gf_scales* dy_scales;

  /* Added before the activation: [width] or [experts, width], in the layout of gate and of up. */
  const DLTensor* gate_bias;
  const DLTensor* up_bias;
  const DLTensor* row_scale; /* one factor for each row of y */

  /* The live rows, as int32 on the device. Other rows are neither read nor written. */
  const DLTensor* row_counts;  /* [experts], for tensors of shape [experts, capacity, width] */
  const DLTensor* row_offsets; /* [experts + 1]: expert e has the rows from [e] up to [e + 1] */
  /* Written, for row_offsets with columnwise_data: where each expert starts along the transpose's
   * rows, always on a multiple of 128. */
  const DLTensor* columnwise_offsets;

  /* Further results of gf_backward. */
  const DLTensor* dgate_bias; /* [width] or [experts, width] */
  const DLTensor* dup_bias;
  const DLTensor* drow_scale;
  const gf_output* y; /* the forward result, computed again; never quantized */
} gf_options;

/* The kernels of the GEMMs. A tile is tokens x sums, and needs Hopper (sm_90). */
typedef enum gf_kernel {
  GF_KERNEL_AUTO = 0,
  GF_KERNEL_DECODE = 1, /* forward, from sm_80 on; gf_linear_forward takes up to 64 tokens */
  GF_KERNEL_64X128 = 2,
  GF_KERNEL_128X128 = 3,
  GF_KERNEL_128X192 = 4,
  GF_KERNEL_128X256 = 5, /* forward, FP8 */
  GF_KERNEL_MMA_SYNC = 6 /* 16-bit operands, from sm_80 on. The four before it need Hopper */
} gf_kernel;

/* Who multiplies. Without a matmul in the context, only our kernels can. */
typedef enum gf_path {
  GF_PATH_AUTO = 0,   /* our kernel where one applies and is faster, and else the matmul */
  GF_PATH_FUSED = 1,  /* our kernel, or GF_UNSUPPORTED */
  GF_PATH_UNFUSED = 2 /* the matmul, and then the elementwise kernel */
} gf_path;

/* What only the GEMMs take. NULL gives the defaults. */
typedef struct gf_linear_options {
  size_t struct_size;
  int32_t kernel;         /* a gf_kernel, to force one */
  int32_t depth_slices;   /* to force a split of the depth, which GF_KERNEL_64X128 can do */
  int64_t zero_dead_rows; /* non-zero: the rows of no expert become zero in each plain result */

  /* For FP8 operands. */
  const gf_scales* x_scales; /* of x, or of dy */
  const gf_scales* w_scales; /* of w_gate, or of w */
  const gf_scales* w_up_scales;

  /* Forward: saves what was activated, biases included. Each row has its gates, then any ups. */
  const gf_output* preact;

  /* Backward: the activation's gradient is taken of alpha * dy w + beta * source. A source is for
   * GF_LAYOUT_UNGATED, and is not read if beta is zero. By default alpha is 1 and beta is 0. */
  const DLTensor* source;
  const float* alpha; /* on the host, read during the call */
  const float* beta;
  const DLTensor* device_alpha; /* or else single float32 values, read by the kernel */
  const DLTensor* device_beta;

  int64_t path; /* a gf_path */
} gf_linear_options;

/* Calls task(task_state, i) once for each i in [0, count), on any threads, and then returns. */
typedef void (*gf_parallel_for)(void* state, int32_t count,
                                void (*task)(void* task_state, int32_t i), void* task_state);

/* One plain GEMM that the library asks of the caller: d = a b, summed in FP32 or better. Each
 * matrix has the stride 1 along one axis, as BLAS needs, and no size is zero. Strides are never
 * NULL, and byte offsets are zero.
 *
 * On the CPU, a, b and d are [m, k], [k, n] and [m, n]. On a GPU, experts add three forms:
 *
 *   a          b          d          row_offsets
 *   [m, k]     [e, k, n]  [m, n]     divide m. Rows of d outside them may get any value
 *   [m, k]     [k, n]     [e, m, n]  divide k. An expert with no rows gets zeros
 *   [e, m, k]  [e, k, n]  [e, m, n]  NULL
 */
typedef struct gf_gemm {
  size_t struct_size;
  const DLTensor* a;
  const DLTensor* b;
  DLTensor* d;
  int64_t accumulate;          /* non-zero: d += a b */
  const DLTensor* row_offsets; /* int32 [e + 1] on the device, in order and in range */
  int64_t from_row_zero;       /* non-zero: the first offset is known to be 0 */
  const DLTensor* bias;        /* see GF_MATMUL_BIAS */
  const DLTensor* a_scale;     /* see GF_MATMUL_FP8 */
  const DLTensor* b_scale;
  void* stream; /* the context's */
} gf_gemm;

/* Runs the GEMM, or queues it on the stream, and returns 0. Anything else ends the call. */
typedef int32_t (*gf_matmul)(void* state, const gf_gemm* gemm);

/* Every matmul takes float32. These say what else it takes; the library makes up for the rest by
 * converting in its workspace, which is slower. */
typedef enum gf_matmul_feature {
  GF_MATMUL_HALF = 1, /* a, b and d all float16, or all bfloat16 */
  GF_MATMUL_WIDE = 2, /* such a and b, with a float32 d */
  GF_MATMUL_BIAS = 4, /* adds `bias`, [n] of d's type, to each row. Not with experts */
  /* a and b are the bytes of E4M3 values with the stride 1 along k, and d is dense. Their float32
   * scales are [m, k / 128], and [k / 128, n] or [k / 128, n / 128]. Not with experts. */
  GF_MATMUL_FP8 = 8,
  /* For a grouped bfloat16 GEMM that never waits and allocates its own result, as PyTorch's does.
   * With row_offsets, d->data may then be NULL: set it to dense memory, on a multiple of 16 bytes,
   * that outlives the call. On any card but Hopper, it is preferred to our own kernel. */
  GF_MATMUL_ALLOCATES = 16
} gf_matmul_feature;

/* A dense tensor that the caller should allocate, on a multiple of 16 bytes. */
typedef struct gf_buffer {
  DLDataType dtype;
  int32_t ndim;
  int64_t shape[GF_MAX_RANK];
} gf_buffer;

enum { GF_MLP_MAX_SAVED = 8, GF_MLP_MAX_STAGES = 8, GF_MLP_MAX_GRADIENTS = 32 };

/* What a layer needs. */
typedef struct gf_mlp_plan {
  gf_buffer y;
  /* What the forward pass keeps for the backward pass. With GF_SAVE_PREACT and no `transposed`, the
   * first is [rows, 2 * intermediate size]: each row's gates and then its ups. */
  gf_buffer saved[GF_MLP_MAX_SAVED];
  int64_t saved_count;
  uint64_t signature; /* of the sizes and options on which those depend */

  /* For a pass that runs in stages. Stages count from 1, and these lists from 0. */
  int64_t stage_count;
  size_t stage_workspace_bytes[GF_MLP_MAX_STAGES];
  size_t carry_bytes;
  int64_t last_carry_stage; /* the last that needs the carry */
  /* The stage that writes each gradient, in the order of gf_mlp_gradients; 0 if it is not wanted.
   */
  int64_t gradient_stages[GF_MLP_MAX_GRADIENTS];
  /* Non-zero: with GF_MATMUL_ALLOCATES, the gradients of the weights may be dense tensors with NULL
   * data. They then get the memory that the matmul gave. */
  int64_t matmul_allocates;
} gf_mlp_plan;

typedef struct gf_plan {
  size_t struct_size;
  size_t workspace_bytes; /* for a layer: of a whole pass that is given no carry */
  /* These are for the GEMMs. A layer's forward pass sets `kernel` if it decodes. */
  int32_t kernel; /* a gf_kernel; GF_KERNEL_AUTO if the context's matmul will multiply */
  int32_t depth_slices;
  int64_t faster;   /* zero if cuBLAS and then gf_forward or gf_backward should take less time */
  char reason[256]; /* why the matmul multiplies, or why a second kernel quantizes; or empty */

  gf_mlp_plan mlp; /* for the layers */
} gf_plan;

/* How a call runs. Of these, only the matmul can change a result. NULL gives the defaults. */
typedef struct gf_context {
  size_t struct_size;
  void* stream;                 /* CUDA: a cudaStream_t */
  gf_parallel_for parallel_for; /* CPU: the caller's threads, in place of the library's pool */
  void* parallel_for_state;
  int32_t threads;     /* CPU: at most this many; by default, one for each available core */
  int32_t disable_pdl; /* CUDA: non-zero turns programmatic dependent launch off */
  /* Scratch memory on the tensors' device, on a multiple of 16 bytes. It needs no clearing. */
  void* workspace;
  size_t workspace_bytes;
  /* If set, the call only checks its arguments and fills this in. Addresses may be null, and
   * count only for their alignment. */
  gf_plan* plan;
  /* The caller's GEMM, for what our kernels do not multiply. cublas.hpp and cblas.hpp have ready
   * ones. It is called on the caller's thread, and never for a plan. */
  gf_matmul matmul;
  void* matmul_state;
  int64_t matmul_features; /* a sum of gf_matmul_feature */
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

/* y = f(x w_gate^T + gate_bias) * v(x w_up^T + up_bias), in one kernel. x is [..., depth], and the
 * weights are [width, depth], or [experts, width, depth] with row_counts or row_offsets. For packed
 * or ungated weights `w_up` is NULL, and options.layout describes the rows of `w_gate`.
 *
 * Where no kernel applies, this and the next use the context's matmul. Without one they return
 * GF_UNSUPPORTED, with the reason. */
GF_API gf_status gf_linear_forward(const DLTensor* x, const DLTensor* w_gate, const DLTensor* w_up,
                                   const gf_output* y, const gf_options* options,
                                   const gf_linear_options* linear, const gf_context* context);

/* gf_backward(dy w, gate, up, ...), in one kernel. `w` is the next layer's weights as they are
 * stored, [depth, width] or [experts, depth, width]; in FP8 it is their transpose. `dgate` and
 * `dup` may be exactly the memory of gate, up or the source. */
GF_API gf_status gf_linear_backward(const DLTensor* dy, const DLTensor* w, const DLTensor* gate,
                                    const DLTensor* up, const gf_output* dgate,
                                    const gf_output* dup, const gf_options* options,
                                    const gf_linear_options* linear, const gf_context* context);

/* What a layer's forward pass keeps for its backward pass. */
typedef enum gf_save {
  GF_SAVE_NOTHING = 0, /* for inference: there is no backward pass */
  GF_SAVE_PREACT = 1,  /* gate and up */
  GF_SAVE_FP8 = 2,     /* gate and up as E4M3, in blocks of 128 */
  GF_SAVE_INPUT = 3    /* neither: the backward pass computes them again from x */
} gf_save;

/* LoRA. A projection of the input v gains scaling * (dropout(v) a^T b^T + bias). These tensors may
 * have any float type, and are never `transposed`. */
typedef struct gf_adapter {
  size_t struct_size;
  const DLTensor* a;    /* [rank, inputs] */
  const DLTensor* b;    /* [outputs, rank], with its rows in the order of the projection's */
  const DLTensor* bias; /* [outputs]; optional */
  const float* scaling; /* on the host, read during the call; by default 1 */
  /* dropout(v) is v / (1 - dropout) where the mask is not zero, and zero elsewhere. The mask is
   * dense uint8 in the shape of v. The caller draws it, and passes it to both directions. */
  const DLTensor* mask;
  double dropout;
} gf_adapter;

/* A feed-forward layer and its input: y = (f(x w_gate^T + gate_bias) * v(x w_up^T + up_bias))
 * w_down^T + down_bias. Only x and w_gate are always needed. x and plain weights share one type.
 *
 * With row_offsets, row_counts or top_k_index, weights have a first axis of experts. So has
 * down_bias, and so may the other biases. */
typedef struct gf_mlp {
  size_t struct_size;
  gf_activation activation;
  int64_t layout; /* a gf_layout, for the rows of w_gate and for gate_bias; not GF_LAYOUT_BLOCKS */

  const DLTensor* x;      /* [..., hidden size] */
  const DLTensor* w_gate; /* [intermediate size, hidden size]; twice the rows if it holds both */
  const DLTensor* w_up;
  const DLTensor* w_down; /* [outputs, intermediate size]. Without it, y is the activation's */
  const DLTensor* gate_bias;
  const DLTensor* up_bias;
  const DLTensor* down_bias;
  const DLTensor* row_scale; /* a factor for each row of the activation; not with top_k_index */

  /* Routed experts: each token's result is the sum, over its choices, of weight * expert(x). An
   * index that is no expert's adds nothing. Both are [..., k] or [tokens, k]. */
  const DLTensor* top_k_weights;
  const DLTensor* top_k_index; /* int32 or int64 */

  /* Experts whose rows are sorted already, as in gf_options. Other rows of y and of x's gradient
   * become zero. row_counts is only for a layer without w_down. */
  const DLTensor* row_offsets;
  const DLTensor* row_counts;

  int64_t transposed;   /* non-zero: the weights and their gradients have their last axes swapped */
  int64_t save;         /* a gf_save */
  int64_t chunk_tokens; /* with GF_SAVE_INPUT, a dense layer takes this many tokens at a time */
  /* Non-zero: every GEMM takes E4M3, in blocks of 1 x 128, or 128 x 128 for weights. Sizes must be
   * multiples of 128, and `save` GF_SAVE_FP8 or GF_SAVE_NOTHING. */
  int64_t fp8;
  /* As in gf_linear_options: for the two GEMMs that hold the activation, and those of experts. */
  int64_t path;
  int32_t kernel;
  int32_t depth_slices;

  /* A weight that has these is quantized: it is the bytes of its rows, and has no gradient. */
  const gf_scales* w_gate_scales;
  const gf_scales* w_up_scales;
  const gf_scales* w_down_scales;

  /* For a dense layer, and not with fp8. One adapter serves a packed w_gate. */
  const gf_adapter* gate_adapter;
  const gf_adapter* up_adapter;
  const gf_adapter* down_adapter;
} gf_mlp;

/* What passes from one call of a layer to the next. */
typedef struct gf_mlp_state {
  size_t struct_size;
  const DLTensor* saved[GF_MLP_MAX_SAVED]; /* as the plan describes them */
  uint64_t signature; /* the forward pass sets this to its plan's, and later calls check it */

  /* 0 runs a whole pass. Otherwise call once for each of the plan's stages, in order: the saved
   * tensors are complete after the first forward stage, and memory can be freed between backward
   * ones. A stage touches only the outputs that it writes, so the others' data may be NULL. */
  int64_t stage;
  /* What one stage leaves for the next, on a multiple of 16 bytes. With GF_SAVE_PREACT, the
   * backward pass may be given the memory of saved[0], which it then overwrites. A whole pass that
   * has no carry takes it from the workspace. */
  void* carry;
  size_t carry_bytes;
} gf_mlp_state;

typedef struct gf_adapter_gradients {
  DLTensor* a;
  DLTensor* b;
  DLTensor* bias;
} gf_adapter_gradients;

/* Each has the shape of its tensor. Those that are NULL are not computed. */
typedef struct gf_mlp_gradients {
  size_t struct_size;
  DLTensor* x;
  DLTensor* w_gate;
  DLTensor* w_up;
  DLTensor* w_down;
  DLTensor* gate_bias;
  DLTensor* up_bias;
  DLTensor* down_bias;
  DLTensor* row_scale;
  DLTensor* top_k_weights;
  gf_adapter_gradients gate_adapter;
  gf_adapter_gradients up_adapter;
  gf_adapter_gradients down_adapter;
} gf_mlp_gradients;

/* Runs the layer. For a plan, y and the saved tensors may be NULL. So may `state` itself, there and
 * with GF_SAVE_NOTHING. */
GF_API gf_status gf_mlp_forward(const gf_mlp* mlp, const DLTensor* y, gf_mlp_state* state,
                                const gf_context* context);

/* Writes the gradients, given `mlp` and `state` as the forward pass had them. A tensor of `mlp`
 * that none of them reads gives only its shape, and its data may be NULL: see docs/c-api.md. */
GF_API gf_status gf_mlp_backward(const gf_mlp* mlp, const DLTensor* dy, const gf_mlp_state* state,
                                 const gf_mlp_gradients* gradients, const gf_context* context);

/* y = x, quantized. `options` may be NULL, and has no activation or layout. */
GF_API gf_status gf_quantize(const DLTensor* x, const gf_output* y, const gf_options* options,
                             const gf_context* context);

/* y = (data - zero point) * scale * global scale. `options` may be NULL, and has at most the live
 * rows. */
GF_API gf_status gf_dequantize(const DLTensor* data, const gf_scales* scales, const DLTensor* y,
                               const gf_options* options, const gf_context* context);

/* One step of delayed scaling, on dense float32 tensors: scale and amax [...], history [...,
 * steps]. Pushes amax onto the front of the history, sets scale to what `quant` would find for
 * 2^margin times the history's maximum, and zeroes amax. An amax that is not finite is dropped, and
 * a history of zeros leaves the scale as it was. */
GF_API gf_status gf_update_scale(const DLTensor* scale, const DLTensor* amax,
                                 const DLTensor* history, const gf_quant* quant, int32_t margin,
                                 const gf_context* context);

/* Loads the back end of a DLDeviceType and describes it in one line, or says why it cannot run. */
GF_API gf_status gf_backend_info(int32_t device_type, const char** description);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*) */

#endif /* GATEFUSE_GATEFUSE_H_ */
