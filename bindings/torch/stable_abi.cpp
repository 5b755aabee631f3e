#include "stable_abi.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <tuple>

#include "function.hpp"
#include "gatefuse/gatefuse.hpp"

namespace gatefuse::torch {
namespace {

// The release whose encoding of values this code follows: 2.11.
constexpr uint64_t kVersion = uint64_t{2} << 56 | uint64_t{11} << 48;

int32_t constant(const char* name) { return Function<>(name).attempt(); }

struct Type {
  DLDataType dlpack;
  int32_t code;
};

using Sizes = const int64_t*;

struct Abi {
  Function<void*> delete_tensor{"aoti_torch_delete_tensor_object"};
  Function<void*, void**> share{"aoti_torch_new_tensor_handle"};
  Function<void*, void**> data{"aoti_torch_get_data_ptr"};
  Function<void*, int64_t*> rank{"aoti_torch_get_dim"};
  Function<void*, int64_t**> sizes{"aoti_torch_get_sizes"};
  Function<void*, int64_t**> strides{"aoti_torch_get_strides"};
  Function<void*, int32_t*> dtype{"aoti_torch_get_dtype"};
  Function<void*, int32_t*> device_type{"aoti_torch_get_device_type"};
  Function<void*, int32_t*> device_index{"aoti_torch_get_device_index"};
  // After the strides come a storage offset, and then as for `empty` the type and the device.
  Function<void*, int64_t, Sizes, Sizes, int64_t, int32_t, int32_t, int32_t, void**> from_blob{
      "aoti_torch_create_tensor_from_blob"};
  Function<int64_t, Sizes, Sizes, int32_t, int32_t, int32_t, void**> empty{
      "aoti_torch_empty_strided"};

  Function<size_t, Value*> new_list{"torch_new_list_reserve_size"};
  Function<Value, size_t*> list_size{"torch_list_size"};
  Function<Value, size_t, Value*> list_item{"torch_list_get_item"};
  Function<Value, Value> list_append{"torch_list_push_back"};
  Function<Value> delete_list{"torch_delete_list"};
  Function<Value, const char**> string_text{"torch_string_c_str"};
  Function<Value> delete_string{"torch_delete_string"};

  Function<const char*, const char*, Value*, uint64_t> call{"torch_call_dispatcher"};
  Function<const char*, const char*, const char*, uint32_t, void**> new_library{
      "aoti_torch_library_init_impl"};
  Function<void*, const char*, Kernel, uint64_t> implement{"torch_library_impl"};
  Function<uint32_t*> thread_count{"torch_get_num_threads"};

  int32_t cpu = constant("aoti_torch_device_type_cpu");
  int32_t cuda = constant("aoti_torch_device_type_cuda");
  std::array<Type, 9> types{{{gf::kBF16, constant("aoti_torch_dtype_bfloat16")},
                             {gf::kF32, constant("aoti_torch_dtype_float32")},
                             {gf::kF16, constant("aoti_torch_dtype_float16")},
                             {gf::kBytes, constant("aoti_torch_dtype_uint8")},
                             {gf::kBytes, constant("aoti_torch_dtype_bool")},
                             {{kDLInt, 8, 1}, constant("aoti_torch_dtype_int8")},
                             {{kDLFloat, 64, 1}, constant("aoti_torch_dtype_float64")},
                             {gf::kInt32, constant("aoti_torch_dtype_int32")},
                             {gf::kInt64, constant("aoti_torch_dtype_int64")}}};
};

// Never destroyed, since PyTorch may call an operator while the process ends.
const Abi* abi = nullptr;

int32_t code_of(DLDataType dtype) {
  return std::ranges::find_if(abi->types,
                              [&](const Type& type) {
                                return type.dlpack.code == dtype.code &&
                                       type.dlpack.bits == dtype.bits;
                              })
      ->code;
}

int32_t type_of(DLDevice device) { return device.device_type == kDLCPU ? abi->cpu : abi->cuda; }

template <class Item, class Convert>
std::vector<Item> take_list(Value list, Convert convert) {
  size_t size = 0;
  abi->list_size(list, &size);
  std::vector<Item> items;
  items.reserve(size);
  for (size_t index = 0; index < size; ++index) {
    Value item = 0;
    abi->list_item(list, index, &item);
    items.push_back(convert(item));
  }
  abi->delete_list(list);
  return items;
}

}  // namespace

void load_abi() {
  if (abi == nullptr) abi = new Abi;
}

void Tensor::Release::operator()(void* handle) const {
  std::ignore = abi->delete_tensor.attempt(handle);
}

Tensor Tensor::take(Value value) { return Tensor(std::bit_cast<void*>(value)); }

Tensor Tensor::take_optional(Value value) {
  const std::unique_ptr<Value> box(std::bit_cast<Value*>(value));
  return box != nullptr ? take(*box) : Tensor();
}

Tensor Tensor::borrow(const DLTensor* tensor) {
  void* handle = nullptr;
  if (tensor != nullptr) {
    abi->from_blob(tensor->data, tensor->ndim, tensor->shape, tensor->strides, 0,
                   code_of(tensor->dtype), type_of(tensor->device), index_of(tensor->device),
                   &handle);
  }
  return Tensor(handle);
}

Tensor Tensor::empty(DLDevice device, DLDataType dtype, int rank, const int64_t* shape) {
  std::array<int64_t, GF_MAX_RANK> strides{};
  int64_t stride = 1;
  for (int axis = rank - 1; axis >= 0; stride *= std::max<int64_t>(shape[axis--], 1))
    strides[axis] = stride;
  void* handle = nullptr;
  std::ignore = abi->empty.attempt(rank, shape, strides.data(), code_of(dtype), type_of(device),
                                   index_of(device), &handle);
  return Tensor(handle);
}

Tensor Tensor::share() const {
  void* handle = nullptr;
  abi->share(handle_.get(), &handle);
  return Tensor(handle);
}

void* Tensor::data() const {
  void* address = nullptr;
  abi->data(handle_.get(), &address);
  return address;
}

DLTensor Tensor::describe() const {
  DLTensor tensor{data()};
  int64_t rank = 0;
  int32_t dtype = 0;
  int32_t device_type = 0;
  abi->rank(handle_.get(), &rank);
  abi->sizes(handle_.get(), &tensor.shape);
  abi->strides(handle_.get(), &tensor.strides);
  abi->dtype(handle_.get(), &dtype);
  abi->device_type(handle_.get(), &device_type);
  tensor.ndim = static_cast<int32_t>(rank);
  // The library refuses the empty type, and the device of no kind, that any other gets.
  const auto* const type = std::ranges::find(abi->types, dtype, &Type::code);
  if (type != abi->types.end()) tensor.dtype = type->dlpack;
  if (device_type == abi->cpu) tensor.device.device_type = kDLCPU;
  if (device_type == abi->cuda) {
    tensor.device.device_type = kDLCUDA;
    abi->device_index(handle_.get(), &tensor.device.device_id);
  }
  return tensor;
}

std::vector<Tensor> take_tensors(Value list) { return take_list<Tensor>(list, Tensor::take); }

std::vector<double> take_numbers(Value list) {
  return take_list<double>(list, [](Value item) { return std::bit_cast<double>(item); });
}

std::string take_string(Value text) {
  const char* characters = nullptr;
  abi->string_text(text, &characters);
  std::string result = characters;
  abi->delete_string(text);
  return result;
}

Value give_tensors(std::vector<Tensor> tensors) {
  Value list = 0;
  abi->new_list(tensors.size(), &list);
  for (Tensor& tensor : tensors) abi->list_append(list, std::move(tensor).give());
  return list;
}

bool call(const char* name, const char* overload, Value* stack) {
  return abi->call.attempt(name, overload, stack, kVersion) == 0;
}

void implement(const char* name, Kernel kernel) {
  for (const char* key : {"CPU", "CUDA"}) {
    void* library = nullptr;  // never closed, which would take the kernel away
    abi->new_library("gatefuse", key, __FILE__, __LINE__, &library);
    abi->implement(library, name, kernel, kVersion);
  }
}

void* current_stream(int32_t device) {
  static const Function<int32_t, void**> kCurrent("aoti_torch_get_current_cuda_stream",
                                                  kCudaLibrary);
  void* stream = nullptr;
  kCurrent(device, &stream);
  return stream;
}

int32_t thread_count() {
  uint32_t count = 0;
  abi->thread_count(&count);
  return static_cast<int32_t>(count);
}

}  // namespace gatefuse::torch
