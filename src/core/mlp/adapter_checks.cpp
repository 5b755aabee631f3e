// The part of Checker that reads a layer's adapters.

#include <cmath>

#include "core/abi_struct.hpp"
#include "core/gemm/call.hpp"
#include "core/mlp/call.hpp"

namespace gatefuse::mlp {
namespace {

constexpr const char* kAdapterNames[] = {"gate_adapter", "up_adapter", "down_adapter"};

}  // namespace

void Checker::read_adapters() {
  const gf_adapter* const given[] = {given_.gate_adapter, given_.up_adapter, given_.down_adapter};
  layer_.adapter_dtype = layer_.dtype();
  for (const Slot weight : kWeightSlots) {
    if (given[weight - kWGate] == nullptr) continue;
    const char* const name = kAdapterNames[weight - kWGate];
    if (!layer_[weight]) refuse(name, " is given, but ", kNames[weight], " is not. Leave it out.");
    if (layer_.experts > 0 || layer_.fp8) {
      fail(GF_UNSUPPORTED, name, " is given, but adapters do not go with ",
           layer_.experts > 0 ? "experts" : "fp8", ". Leave out one of the two.");
    }
    adapters_[weight - kWGate] = read_struct(given[weight - kWGate], name);
    read_adapter(weight);
  }
  for (const Slot weight : kWeightSlots) {
    const bool joins = layer_.adapter_joins(weight) && !layer_.fuses_quantized(weight);
    if (!is_forced(layer_.wishes) || !layer_.is_adapted(weight) || joins) continue;
    fail(GF_UNSUPPORTED, "the fused path was asked for, but ", kAdapterNames[weight - kWGate],
         " cannot join its GEMM. That rules out quantized or transposed weights, a wider adapter ",
         "in a float16 layer, and dropout before w_down. Leave the path open.");
  }
}

void Checker::read_adapter(int weight) {
  const gf_adapter& given = adapters_[weight - kWGate];
  const char* const name = kAdapterNames[weight - kWGate];
  const int slot = a_slot(weight);
  const int64_t inputs = weight == kWDown ? layer_.intermediate_size : layer_.hidden_size;
  const int64_t outputs = layer_[weight].size(0);
  const Tensor a = reader_.describe(given.a, kNames[slot]);
  const int64_t rank = a.shape.rank > 0 ? a.shape.sizes[0] : 1;
  expect(a, "the rank, and the inputs of its projection", shape_of({rank, inputs}));
  const Tensor b = reader_.describe(given.b, kNames[slot + 1]);
  expect(b, "the outputs of its projection, and the rank of a", shape_of({outputs, rank}));
  expect(describe(slot + 2), "one value for each output of its projection", shape_of({outputs}));
  constexpr int64_t kMostRank = 4096;
  if (rank > kMostRank)
    fail(GF_UNSUPPORTED, name, " has the rank ", rank, "; the limit is ", kMostRank, ".");
  for (int each = slot; each < slot + 3; ++each) layer_.tensors[each] = Array(tensor_in(each));
  // Float16 would lose the small values of a wider adapter, and of its gradients.
  if (layer_.dtype() == Dtype::kF16 && (a.dtype != Dtype::kF16 || b.dtype != Dtype::kF16))
    layer_.adapter_dtype = Dtype::kF32;

  AdapterOptions& options = layer_.adapters[weight - kWGate];
  if (given.scaling != nullptr) options.scaling = *given.scaling;
  if (!std::isfinite(options.scaling))
    refuse(name, ".scaling is ", options.scaling, "; it must be finite.");
  if (!(given.dropout >= 0 && given.dropout <= 1))
    refuse(name, ".dropout is ", given.dropout, "; it must be from 0 to 1.");
  options.factor =
      given.dropout < 1 ? static_cast<float>(options.scaling / (1 - given.dropout)) : 0;
  if (given.mask == nullptr) {
    if (given.dropout == 0) return;
    refuse(name, ".dropout is ", given.dropout, ", but its mask is null. Draw one, and pass it.");
  }
  const Tensor mask = reader_.describe(given.mask, kMaskNames[weight - kWGate], Dtype::kInt8);
  expect(mask, "a byte for each input of its projection", layer_[kX].shape().with_width(inputs),
         shape_of({layer_.tokens, inputs}));
  TensorReader::require_dense(mask);
  options.mask = Array(given.mask).as_matrix().value_or(Array{});
}

}  // namespace gatefuse::mlp
