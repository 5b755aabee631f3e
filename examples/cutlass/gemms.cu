// Four Hopper GEMMs in CUTLASS, each with a gatefuse functor in its epilogue.
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>

#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <random>

#include "checks.hpp"
#include "gatefuse/cutlass.cuh"

namespace example {

namespace fusion = cutlass::epilogue::fusion;
using Element = cutlass::bfloat16_t;
using RowMajor = cutlass::layout::RowMajor;

// No size is a multiple of the tile's, so the edges are checked too.
constexpr int kRows = 200;
constexpr int kColumns = 264;
constexpr int kDepth = 136;

// D = Fusion(A B^T, C), with all four matrices row-major.
template <class Fusion>
struct Gemm {
  using Tile = cute::Shape<cute::_128, cute::_128, cute::_64>;
  using Cluster = cute::Shape<cute::_1, cute::_1, cute::_1>;
  static constexpr int kAlignment = 16 / sizeof(Element);

  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster,
      cutlass::epilogue::collective::EpilogueTileAuto, float, float, Element, RowMajor, kAlignment,
      Element, RowMajor, kAlignment, cutlass::epilogue::TmaWarpSpecializedCooperative,
      Fusion>::CollectiveOp;
  using Stages =
      cutlass::gemm::collective::StageCountAutoCarveout<sizeof(typename Epilogue::SharedStorage)>;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element, RowMajor, kAlignment, Element,
      cutlass::layout::ColumnMajor, kAlignment, float, Tile, Cluster, Stages,
      cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;
  using Device = cutlass::gemm::device::GemmUniversalAdapter<
      cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>>;
  using FusionArguments = typename Epilogue::FusionCallbacks::Arguments;
};

auto row_stride(int64_t columns) { return cute::make_stride(columns, cute::_1{}, int64_t{0}); }

// Multiples of 1/16: FP32 sums their products exactly, so only the epilogue can add an error.
struct Matrix {
  std::vector<Element> host;
  DeviceArray<Element> device;

  Matrix(int size, int sixteenths, int seed) : host(draw(size, sixteenths, seed)), device(host) {}

  double operator[](int index) const { return static_cast<float>(host[index]); }

  static std::vector<Element> draw(int size, int sixteenths, int seed) {
    std::mt19937 random(seed);
    std::uniform_int_distribution<int> distribution(-sixteenths, sixteenths);
    std::vector<Element> values(size);
    for (Element& value : values) value = Element(distribution(random) / 16.0f);
    return values;
  }
};

struct Problem {
  Matrix a{kRows * kDepth, 12, 1};
  Matrix b{kColumns * kDepth, 12, 2};
  Matrix c{kRows * kColumns, 64, 3};
  Matrix z{kRows * kColumns, 64, 4};

  double product(int index) const {
    const int row = index / kColumns, column = index % kColumns;
    double sum = 0;
    for (int k = 0; k < kDepth; ++k) sum += a[row * kDepth + k] * b[column * kDepth + k];
    return sum;
  }

  // Runs the GEMM, and compares each element of D with wanted(its index).
  template <class Fusion, class Wanted>
  void run(const char* what, const typename Gemm<Fusion>::FusionArguments& fusion_arguments,
           Wanted wanted) const {
    using Device = typename Gemm<Fusion>::Device;
    const DeviceArray<Element> d(kRows * kColumns);
    const typename Device::Arguments arguments{
        cutlass::gemm::GemmUniversalMode::kGemm,
        {kRows, kColumns, kDepth, 1},
        {a.device.data(), row_stride(kDepth), b.device.data(), row_stride(kDepth)},
        {fusion_arguments, c.device.data(), row_stride(kColumns), d.data(), row_stride(kColumns)}};
    const DeviceArray<char> workspace(std::max<size_t>(Device::get_workspace_size(arguments), 1));

    cutlass::Status status = Device::can_implement(arguments);
    if (status == cutlass::Status::kSuccess) status = Device().run(arguments, workspace.data());
    if (status != cutlass::Status::kSuccess) {
      throw std::runtime_error(std::string(what) + ": " + cutlassGetStatusString(status));
    }

    const std::vector<Element> got = d.read();
    for (int i = 0; i < kRows * kColumns; ++i) {
      const double value = wanted(i);
      expect(what, i, static_cast<float>(got[i]), value, bf16_error(value));
    }
    std::printf("%s: ok\n", what);
  }
};

// D = silu(alpha * A B^T + beta * C)
void forward(const Problem& p) {
  using Act = gf::Epilogue<gf::activation_id("silu")>;
  using Fusion = fusion::LinCombEltAct<Act::Forward, Element, float>;
  Gemm<Fusion>::FusionArguments arguments;
  arguments.alpha = 0.5f;
  arguments.beta = 0.25f;

  const Formula silu{"silu"};
  p.run<Fusion>("forward GEMM", arguments,
                [&](int i) { return silu.value(0.5 * p.product(i) + 0.25 * p.c[i]); });
}

// D = A B^T * fatrelu'(Z), with a threshold that is chosen at run time.
void backward(const Problem& p) {
  using Act = gf::Epilogue<gf::activation_id("fatrelu")>;
  using Fusion = fusion::LinCombDeEltAct<RowMajor, Act::Backward, Element, float>;
  Gemm<Fusion>::FusionArguments arguments;
  arguments.activation = {0.3f};
  arguments.aux_ptr = p.z.device.data();
  arguments.dAux = row_stride(kColumns);

  const Formula fatrelu{"fatrelu", {0.3}};
  p.run<Fusion>("backward GEMM", arguments,
                [&](int i) { return p.product(i) * fatrelu.dgate(p.z[i]); });
}

// D = (A B^T + beta * C) * gelu_tanh'(Z), and dbias is the sum of each row of D.
void backward_with_bias(const Problem& p) {
  using Act = gf::Epilogue<gf::activation_id("gelu_tanh")>;
  using Fusion = fusion::LinCombDeEltActDePerRowBias<RowMajor, Act::Backward, Element, float>;
  const DeviceArray<float> dbias(kRows);
  Gemm<Fusion>::FusionArguments arguments;
  arguments.beta = 0.5f;
  arguments.aux_ptr = p.z.device.data();
  arguments.dAux = row_stride(kColumns);
  arguments.dbias_ptr = dbias.data();

  const Formula gelu{"gelu_tanh"};
  const auto wanted = [&](int i) { return (p.product(i) + 0.5 * p.c[i]) * gelu.dgate(p.z[i]); };
  p.run<Fusion>("backward GEMM with dbias", arguments, wanted);

  const std::vector<float> got = dbias.read();
  for (int row = 0; row < kRows; ++row) {
    double sum = 0, error = 0;
    for (int i = row * kColumns; i < (row + 1) * kColumns; ++i) {
      const double value = wanted(i);
      sum += value;
      error += fp32_error(value);
    }
    expect("dbias", row, got[row], sum, error);
  }
  std::printf("dbias: ok\n");
}

// D = clamped_silu(gate = A B^T, up = C), as a tree.
void gated(const Problem& p) {
  using Act = gf::Epilogue<gf::activation_id("clamped_silu")>;
  using Node =
      fusion::Sm90Compute<Act::Gated, Element, float, cutlass::FloatRoundStyle::round_to_nearest>;
  using Fusion = fusion::Sm90EVT<Node, fusion::Sm90AccFetch, fusion::Sm90SrcFetch<Element>>;
  // A tree's arguments are those of its children, and then its own: limit, alpha and offset.
  const Gemm<Fusion>::FusionArguments arguments{{}, {}, {3, 1.702f, 1}};

  const Formula clamped_silu{"clamped_silu", {3, 1.702, 1}};
  p.run<Fusion>("gated GEMM", arguments,
                [&](int i) { return clamped_silu.value(p.product(i), p.c[i]); });
}

}  // namespace example

void check_gemms() {
  const example::Problem problem;
  example::forward(problem);
  example::backward(problem);
  example::backward_with_bias(problem);
  example::gated(problem);
}
