#include "named_call.hpp"

#include <deque>
#include <functional>
#include <string_view>

namespace gatefuse::python {
namespace {

// Builds the C ABI's structs on demand, and keeps them alive. A name that is absent gives null.
class Structs {
 public:
  Structs(const nb::dict& tensors, const nb::dict& quants) {
    for (const auto [name, description] : tensors)
      tensors_.emplace_back(nb::cast<const char*>(name), description);
    for (const auto [name, fields] : quants)
      quants_.push_back(read_quant(nb::cast<const char*>(name), fields));
  }

  const DLTensor* tensor(std::string_view name, std::string_view field = "") const {
    for (const NamedTensor& each : tensors_) {
      if (each.name.size() == name.size() + field.size() && each.name.starts_with(name) &&
          each.name.ends_with(field)) {
        return each.tensor;
      }
    }
    return nullptr;
  }

  const gf_quant* quant(std::string_view name) const {
    const NamedQuant* const found = find_quant(name);
    return found != nullptr ? &found->quant : nullptr;
  }

  // The last of a quant's fields, whose meaning depends on the call.
  int32_t quant_extra(std::string_view name) const { return find_quant(name)->extra; }

  const gf_scales* scales(std::string_view name) {
    if (quant(name) == nullptr) return nullptr;
    return &scales_.emplace_back(gf_scales{sizeof(gf_scales), quant(name), tensor(name, ".scale"),
                                           tensor(name, ".global_scale"), quant_extra(name)});
  }

  const gf_output* output(std::string_view name) {
    if (tensor(name) == nullptr && quant(name) == nullptr) return nullptr;
    const bool quantized = quant(name) != nullptr;
    return &outputs_.emplace_back(
        gf_output{sizeof(gf_output), tensor(name), quant(name), tensor(name, ".scale"),
                  tensor(name, ".columnwise_data"), tensor(name, ".columnwise_scale"),
                  tensor(name, ".global_scale"), quantized ? tensor("given_scale") : nullptr,
                  quantized ? tensor("amax") : nullptr});
  }

 private:
  struct NamedTensor {
    NamedTensor(const char* name, nb::handle description) : name(name), tensor(description) {}

    std::string_view name;
    Tensor tensor;
  };

  struct NamedQuant {
    std::string_view name;
    gf_quant quant;
    int32_t extra;
  };

  static NamedQuant read_quant(const char* name, nb::handle fields) {
    const auto integer = [&](int index) {
      return static_cast<int32_t>(nb::cast<double>(fields[index]));
    };
    const int32_t round_to = integer(7);
    return {
        name,
        {sizeof(gf_quant), integer(0), integer(1), integer(2), integer(3), integer(4), integer(5),
         nb::cast<float>(fields[6]), round_to != 0 ? dtype_of(round_to) : DLDataType{}},
        integer(8)};
  }

  const NamedQuant* find_quant(std::string_view name) const {
    const auto found = std::find_if(quants_.begin(), quants_.end(),
                                    [&](const auto& each) { return each.name == name; });
    return found != quants_.end() ? &*found : nullptr;
  }

  std::deque<NamedTensor> tensors_;
  std::deque<NamedQuant> quants_;
  std::deque<gf_scales> scales_;
  std::deque<gf_output> outputs_;
};

using Call = std::function<gf_status(const gf_context*)>;

Call bind_call(std::string_view function, Structs& structs, gf_options& options) {
  const auto tensor = [&](std::string_view name) { return structs.tensor(name); };
  options.gate_bias = tensor("gate_bias");
  options.up_bias = tensor("up_bias");
  options.row_scale = tensor("row_scale");
  options.row_counts = tensor("row_counts");
  options.row_offsets = tensor("row_offsets");
  options.columnwise_offsets = tensor("columnwise_offsets");
  if (function == "update_scale") {
    return std::bind_front(gf_update_scale, tensor("scale"), tensor("amax"), tensor("history"),
                           structs.quant("scale"), structs.quant_extra("scale"));
  }
  if (function == "dequantize")
    return std::bind_front(gf_dequantize, tensor("gate"), structs.scales("gate"), tensor("y"),
                           &options);
  options.gate_scales = structs.scales("gate");
  options.up_scales = structs.scales("up");
  if (function == "quantize")
    return std::bind_front(gf_quantize, tensor("gate"), structs.output("y"), &options);
  if (function == "forward")
    return std::bind_front(gf_forward, tensor("gate"), tensor("up"), structs.output("y"), &options);
  options.dy_scales = structs.scales("dy");
  options.dgate_bias = tensor("dgate_bias");
  options.dup_bias = tensor("dup_bias");
  options.drow_scale = tensor("drow_scale");
  options.y = structs.output("y");
  return std::bind_front(gf_backward, tensor("dy"), tensor("gate"), tensor("up"),
                         structs.output("dgate"), structs.output("dup"), &options);
}

}  // namespace

size_t run_named_call(const char* function, const nb::dict& tensors, const nb::dict& quants,
                      const nb::tuple& given_options, const nb::tuple& given_context) {
  Structs structs(tensors, quants);
  gf_options options = read_options(given_options);
  gf::Context context = read_context(given_context);
  const Call call = bind_call(function, structs, options);
  const nb::gil_scoped_release unlocked;
  if (const DLTensor* const workspace = structs.tensor("workspace")) {
    context.workspace = workspace->data;
    context.workspace_bytes = workspace->shape[0];
  } else {
    gf_plan plan{sizeof(gf_plan)};
    context.plan = &plan;
    gf::check(call(&context));
    if (plan.workspace_bytes > 0) return plan.workspace_bytes;
    context.plan = nullptr;
  }
  gf::check(call(&context));
  return 0;
}

}  // namespace gatefuse::python
