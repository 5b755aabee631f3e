// The XLA FFI handlers of gatefuse.jax: any elementwise, quantizing or GEMM call, with its tensors
// by name, once for each example of a batch. python/gatefuse/jax/_ffi.py writes the attributes.

#include <deque>
#include <vector>

#include "../named/call.hpp"
#include "buffer.hpp"
#include "cpu_threads.hpp"

namespace gatefuse::xla {

struct Attributes {
  std::string_view function;
  // Names, separated by spaces. Operands past the named ones are outputs' first contents.
  std::string_view inputs;
  std::string_view outputs;
  std::string_view quantized;
  ffi::Span<const double> numbers;  // the fields of each that `quantized` names, then the options
  int64_t batch_rank;  // of every tensor but the workspace; the first output has all examples
  int64_t threads;
  bool pdl;
};

}  // namespace gatefuse::xla

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(gatefuse::xla::Attributes,
                                      StructMember<std::string_view>("function"),
                                      StructMember<std::string_view>("inputs"),
                                      StructMember<std::string_view>("outputs"),
                                      StructMember<std::string_view>("quantized"),
                                      StructMember<Span<const double>>("numbers"),
                                      StructMember<int64_t>("batch_rank"),
                                      StructMember<int64_t>("threads"), StructMember<bool>("pdl"));

namespace gatefuse::xla {
namespace {

std::vector<std::string_view> split(std::string_view names) {
  std::vector<std::string_view> result;
  while (!names.empty()) {
    result.push_back(names.substr(0, names.find(' ')));
    names.remove_prefix(std::min(result.back().size() + 1, names.size()));
  }
  return result;
}

// The activation's id, the layout and the block size, and then the activation's parameters.
constexpr size_t kOptionFields = 3;

gf_options read_options(std::span<const double> fields) {
  gf_options options{sizeof(gf_options)};
  options.activation.id = static_cast<int32_t>(fields[0]);
  options.layout = static_cast<int64_t>(fields[1]);
  options.block_size = static_cast<int64_t>(fields[2]);
  for (const double value : fields.subspan(kOptionFields)) {
    const int32_t index = options.activation.param_count++;
    if (index < GF_MAX_PARAMS) options.activation.params[index] = static_cast<float>(value);
  }
  return options;
}

ffi::Error error_of(gf_status status) {
  const bool callers_fault = status == GF_INVALID_ARGUMENT || status == GF_UNSUPPORTED;
  return {callers_fault ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
          gf_last_error()};
}

ffi::Error run(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
               const Attributes& attributes, DLDevice device, gf_context context) {
  const auto inputs = split(attributes.inputs);
  const auto outputs = split(attributes.outputs);
  const auto quantized = split(attributes.quantized);
  if (inputs.size() > operands.size() || outputs.empty() || outputs.size() != results.size() ||
      quantized.size() * named::kQuantFields + kOptionFields > attributes.numbers.size()) {
    return ffi::Error::InvalidArgument("gatefuse: the call's names do not match its operands.");
  }

  named::Structs structs;
  std::deque<Buffer> buffers;
  const auto add = [&](std::string_view name, const ffi::AnyBuffer& buffer) {
    const size_t batch_rank = name == "workspace" ? 0 : attributes.batch_rank;
    structs.add_tensor(name, buffers.emplace_back(buffer, batch_rank, device).tensor());
  };
  for (size_t i = 0; i < inputs.size(); ++i) add(inputs[i], *operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < outputs.size(); ++i) add(outputs[i], **results.get<ffi::AnyBuffer>(i));
  std::span<const double> numbers(attributes.numbers.begin(), attributes.numbers.size());
  for (const std::string_view name : quantized) {
    structs.add_quant(name, numbers.first<named::kQuantFields>());
    numbers = numbers.subspan(named::kQuantFields);
  }

  gf_options options = read_options(numbers);
  const named::Call call = named::bind_call(attributes.function, structs, options);
  // The examples run in order, so one workspace serves them all.
  structs.add_workspace(context);
  const ffi::Span<const int64_t> batch = buffers[inputs.size()].batch();
  int64_t examples = 1;
  for (const int64_t size : batch) examples *= size;
  for (int64_t example = 0; example < examples; ++example) {
    for (Buffer& buffer : buffers) buffer.select(example, batch);
    if (const gf_status status = call(&context); status != GF_OK) return error_of(status);
  }
  return ffi::Error::Success();
}

ffi::Error run_on_cpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                      Attributes attributes) {
  gf_context context{sizeof(gf_context)};
  context.parallel_for = parallel_for;
  context.parallel_for_state = &pool;
  context.threads = static_cast<int32_t>(
      attributes.threads > 0 ? attributes.threads : std::max<int64_t>(pool.num_threads(), 1));
  return run(operands, results, attributes, {kDLCPU, 0}, context);
}

ffi::Error run_on_cuda(void* stream, int32_t device, ffi::RemainingArgs operands,
                       ffi::RemainingRets results, Attributes attributes) {
  gf_context context{sizeof(gf_context)};
  context.stream = stream;
  context.disable_pdl = attributes.pdl ? 0 : 1;
  return run(operands, results, attributes, {kDLCUDA, device}, context);
}

}  // namespace

extern "C" GF_API XLA_FFI_Handler gf_xla_cpu, gf_xla_cuda;

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    gf_xla_cpu, run_on_cpu,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs<Attributes>());

// A call only launches kernels on the stream, so XLA may capture it in a CUDA graph.
XLA_FFI_DEFINE_HANDLER_SYMBOL(gf_xla_cuda, run_on_cuda,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs<Attributes>(),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace gatefuse::xla
