// Writes the values of quantized weights, with the bits of Weights::value.
//
// Warps     Each takes a span of one row. A lane turns 8 codes into 16 or 32 bytes, so that the
//           stores, which are most of the traffic, are whole lines.
// Edges     A second kernel takes an element at a time: the last columns of a row that is no
//           multiple of 8, or everything if the tensors are not aligned.
// Limit     Memory bandwidth.

#include "cuda/decode/formats.cuh"
#include "cuda/decode/steps.cuh"

namespace gatefuse::cuda {
namespace {

constexpr uint32_t kWarps = 8;
constexpr uint32_t kPiecesInFlight = 4;
constexpr uint32_t kSpan = kPiecesInFlight * kWarpSize * kCodes;

// Calls visit(expert, row, first column, the row's values) for this warp's spans.
template <class Visitor>
GF_DEVICE void for_each_span(const Dequantize& problem, Visitor visit) {
  const uint32_t output = blockIdx.x * kWarps + threadIdx.x / kWarpSize;
  take_turn();
  if (output >= problem.rows) return;
  GF_NO_UNROLLING
  for (uint32_t expert = blockIdx.z; expert < problem.experts; expert += gridDim.z) {
    GF_NO_UNROLLING
    for (uint32_t first = blockIdx.y * kSpan; first < problem.columns; first += gridDim.y * kSpan) {
      visit(problem.first_expert + expert, problem.weights.row_of(output), first,
            problem.values.at(output) + expert * problem.expert_stride);
    }
  }
}

GF_DEVICE void store_piece(std::byte* address, const float (&values)[kCodes], Dtype dtype) {
  if (dtype == Dtype::kF16) return Fragment<Fixed<Dtype::kF16>, 8>::store(address, values, dtype);
  if (dtype == Dtype::kBF16) return Fragment<Fixed<Dtype::kBF16>, 8>::store(address, values, dtype);
  Fragment<Fixed<Dtype::kF32>, 4>::store(address, values, dtype);
  Fragment<Fixed<Dtype::kF32>, 4>::store(address + 16, values + 4, dtype);
}

// Of one row of a format that has a decoder.
template <template <Dtype> class Format>
class DecodedRow {
  using Decoder = Format<Dtype::kF16>;

 public:
  static constexpr int kBits = Decoder::kBits;

  GF_DEVICE DecodedRow(const Weights& weights, uint32_t expert, uint32_t row)
      : weights_(weights), expert_(expert), row_(row), global_(weights.global_scale(expert)) {}

  GF_DEVICE void read_group(uint32_t column, float& scale, uint32_t& key) const {
    const uint32_t group = column >> weights_.group_shift;
    scale = weights_.scale(expert_, row_, group);
    if constexpr (std::is_same_v<Decoder, Int4<Dtype::kF16>>)
      key = Decoder::key_of(weights_.zero_point(expert_, row_, group));
    if constexpr (std::is_same_v<Decoder, E2M1<Dtype::kF16>>) key = Decoder::kUnscaled;
  }

  GF_DEVICE void decode(const uint32_t* words, float scale, uint32_t key,
                        float (&values)[kCodes]) const {
    Pairs pairs;
    Decoder::widen(words, key, pairs);
    GF_UNROLL
    for (int i = 0; i < kCodes; i += 2) unpack_pair<Dtype::kF16>(pairs[i / 2], values + i);
    GF_UNROLL
    for (float& value : values) value = value * Decoder::kUnit * scale * global_;
  }

 private:
  const Weights& weights_;
  uint32_t expert_;
  uint32_t row_;
  float global_;
};

// The lanes hold the codebook, so a shuffle looks a code up.
class CodebookRow {
 public:
  static constexpr int kBits = 4;

  GF_DEVICE CodebookRow(const Weights& weights, uint32_t /*expert*/, uint32_t row)
      : weights_(weights),
        row_(row),
        own_(bits_of(weights.codebook.values[lane_id() % Codebook::kCodes])) {}

  GF_DEVICE void read_group(uint32_t column, float& scale, uint32_t& /*key*/) const {
    scale = weights_.codebook_scale(row_, column);
  }

  GF_DEVICE void decode(const uint32_t* words, float scale, uint32_t /*key*/,
                        float (&values)[kCodes]) const {
    GF_UNROLL
    for (int i = 0; i < kCodes; ++i)
      values[i] = float_of(__shfl_sync(kAllLanes, own_, words[0] >> 4 * (i ^ 1) & 15)) * scale;
  }

 private:
  const Weights& weights_;
  uint32_t row_;
  uint32_t own_;
};

template <class Row>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    dequantize_kernel(const __grid_constant__ Dequantize problem) {
  const Weights& weights = problem.weights;
  for_each_span(problem, [&](uint32_t expert, uint32_t row, uint32_t first, std::byte* target) {
    const auto column_of = [&](uint32_t piece) {
      return first + (piece * kWarpSize + lane_id()) * kCodes;
    };
    // Past the end a lane reads the last piece again, so that no branch comes between the loads.
    const auto source_of = [&](uint32_t piece) {
      return problem.first_column + min_of(column_of(piece), problem.columns - kCodes);
    };
    uint32_t words[kPiecesInFlight][Row::kBits / 4];
    GF_UNROLL
    for (uint32_t piece = 0; piece < kPiecesInFlight; ++piece) {
      ptx::load_global<Row::kBits>(
          weights.codes(expert, row) + source_of(piece) / kCodes * Row::kBits, words[piece]);
    }
    const Row reader(weights, expert, row);
    float scales[kPiecesInFlight];
    uint32_t keys[kPiecesInFlight] = {};
    GF_UNROLL
    for (uint32_t piece = 0; piece < kPiecesInFlight; ++piece)
      reader.read_group(source_of(piece), scales[piece], keys[piece]);
    GF_UNROLL
    for (uint32_t piece = 0; piece < kPiecesInFlight; ++piece) {
      float values[kCodes];
      reader.decode(words[piece], scales[piece], keys[piece], values);
      if (column_of(piece) < problem.columns)
        store_piece(target + column_of(piece) * problem.values.column_stride, values,
                    problem.values.dtype);
    }
  });
}

__global__ void __launch_bounds__(kWarps* kWarpSize)
    dequantize_edge_kernel(const __grid_constant__ Dequantize problem) {
  for_each_span(problem, [&](uint32_t expert, uint32_t row, uint32_t first, std::byte* target) {
    const uint32_t end = min_of(first + kSpan, problem.columns);
    GF_NO_UNROLLING
    for (uint32_t column = first + lane_id(); column < end; column += kWarpSize) {
      const float value = problem.weights.value(expert, row, problem.first_column + column);
      Fragment<Mixed, 1>::store(target + column * problem.values.column_stride, &value,
                                problem.values.dtype);
    }
  });
}

bool is_aligned(const Dequantize& problem) {
  const Weights& weights = problem.weights;
  const Grid& values = problem.values;
  const uint64_t codes =
      reinterpret_cast<uintptr_t>(weights.data) | weights.expert_stride | weights.row_stride;
  const uint64_t targets =
      reinterpret_cast<uintptr_t>(values.data) | problem.expert_stride | values.row_stride;
  // A codebook's blocks run on between rows, and must not end inside a lane's codes.
  return codes % bits_per_value(weights.format) == 0 && targets % 16 == 0 &&
         weights.codebook.columns % kCodes == 0 && values.column_stride == size_of(values.dtype);
}

cudaError_t launch_spans(void (*kernel)(Dequantize), const Dequantize& problem,
                         const Queue& queue) {
  constexpr uint32_t kMostBlocks = 65535;
  if (problem.columns == 0) return cudaSuccess;
  const dim3 blocks(ceil_div(problem.rows, kWarps),
                    min_of(ceil_div(problem.columns, kSpan), kMostBlocks),
                    min_of(problem.experts, kMostBlocks));
  return launch(kernel, problem, blocks, kWarps * kWarpSize, queue);
}

}  // namespace

cudaError_t launch_weights(const Dequantize& problem, const Queue& queue) {
  const Format format = problem.weights.format;
  const auto kernel = format == Format::kCodebook ? dequantize_kernel<CodebookRow>
                      : format == Format::kInt4   ? dequantize_kernel<DecodedRow<Int4>>
                      : format == Format::kInt8   ? dequantize_kernel<DecodedRow<Int8>>
                      : format == Format::kE2M1   ? dequantize_kernel<DecodedRow<E2M1>>
                      : format == Format::kE4M3   ? dequantize_kernel<DecodedRow<E4M3>>
                                                  : dequantize_kernel<DecodedRow<E5M2>>;
  Dequantize body = problem;
  body.columns = is_aligned(problem) ? problem.columns / kCodes * kCodes : 0;
  Dequantize edge = problem;
  edge.first_column += body.columns;
  edge.columns -= body.columns;
  edge.values.data = problem.values.at(0, body.columns);
  const cudaError_t status = launch_spans(kernel, body, queue);
  return status == cudaSuccess ? launch_spans(dequantize_edge_kernel, edge, queue) : status;
}

}  // namespace gatefuse::cuda
