#include "weights.hpp"

#include <random>

#include "../core/elements.hpp"

namespace {

using Shape = std::vector<int64_t>;

Shape in_bytes(Shape shape, int bits) {
  shape.back() = pieces(shape.back() * bits, 8);
  return shape;
}

uint8_t& byte_at(const GuardedTensor& tensor, int64_t index) {
  return *reinterpret_cast<uint8_t*>(tensor.address(index));
}

// The root mean square of random finite codes, roughly.
double typical_size(gf_format format) {
  if (format == GF_FORMAT_E5M2) return 8192;
  return format == GF_FORMAT_E2M1 ? 3 : format == GF_FORMAT_INT4 ? 6 : 90;
}

}  // namespace

QuantizedWeights::QuantizedWeights(const Scheme& given, Shape given_shape, DLDevice device,
                                   unsigned seed, Strides code_strides)
    : scheme(given),
      shape(std::move(given_shape)),
      codes(gf::kBytes, in_bytes(shape, scheme.bits()), device, code_strides),
      quant(scheme.recipe, scheme.format),
      experts_(shape.size() == 3 ? shape[0] : 1),
      rows_(shape.end()[-2]) {
  quant.block_rows = scheme.block_rows;
  quant.block_columns = scheme.block_columns;
  scales.quant = &quant;
  if (scheme.recipe != GF_RECIPE_TENSOR) {
    const DLDataType dtype = scheme.has_byte_scales() ? gf::kBytes : scheme.scale_dtype;
    scales.scale = scale.emplace(dtype, table_shape(rows_per_scale(), scheme.shared), device).get();
  }
  if (scheme.recipe == GF_RECIPE_TENSOR || scheme.recipe == GF_RECIPE_NVFP4) {
    const Shape count{scheme.shared ? 1 : experts_};
    scales.global_scale = global_scale.emplace(scheme.scale_dtype, count, device).get();
  }
  if (scheme.zero_points != ZeroPoints::kNone) {
    const bool words = scheme.zero_points == ZeroPoints::kWords;
    const Shape table = table_shape(rows_per_zero_point(), scheme.shared && !words);
    scales.zero_point = zero_point.emplace(words ? gf::kInt32 : gf::kBytes, table, device).get();
  }
  randomize(seed);
}

void QuantizedWeights::randomize(unsigned seed) {
  std::mt19937 random(seed);
  for (int64_t i = 0; i < codes.size(); ++i) {
    uint8_t& byte = byte_at(codes, i);
    do {
      byte = random();
    } while (scheme.bits() == 8 && !std::isfinite(unscaled(byte)));
  }
  const int exponent = -std::ilogb(typical_size(scheme.format) * std::sqrt(columns())) - 1;
  // From a half to twice the right size, in 16 bits.
  const auto near = [&](int power) {
    const auto fraction = static_cast<double>(random() % 32768);
    return std::ldexp(1 + fraction / 32768, power - static_cast<int>(random() % 2));
  };
  const bool nvfp4 = scheme.recipe == GF_RECIPE_NVFP4;
  for (int64_t i = 0; scale && i < scale->size(); ++i) {
    if (scheme.has_byte_scales()) {
      byte_at(*scale, i) = nvfp4 ? 0x6F + random() % 16 : 126 + exponent + random() % 3;
    } else {
      scale->set(i, near(exponent));
    }
  }
  for (int64_t i = 0; global_scale && i < global_scale->size(); ++i)
    global_scale->set(i, near(exponent - (nvfp4 ? 8 : 0)));
  for (int64_t i = 0; zero_point && i < zero_point->size(); ++i) {
    if (scheme.zero_points == ZeroPoints::kWords) {
      store_bits<uint32_t>(zero_point->address(i), random());
    } else {
      byte_at(*zero_point, i) = random() % 17;
    }
  }
}

int64_t QuantizedWeights::group_size() const {
  if (scheme.recipe == GF_RECIPE_BLOCK) return scheme.block_columns;
  return scheme.recipe == GF_RECIPE_MX ? 32 : scheme.recipe == GF_RECIPE_NVFP4 ? 16 : columns();
}

Shape QuantizedWeights::table_shape(int64_t rows_per_line, bool shared) const {
  const int64_t groups = pieces(columns(), group_size());
  if (shared || shape.size() == 2) return {pieces(rows(), rows_per_line), groups};
  return {experts_, pieces(rows_, rows_per_line), groups};
}

int64_t QuantizedWeights::table_index(const GuardedTensor& table, int64_t rows_per_line,
                                      int64_t row, int64_t column) const {
  const Shape& sizes = table.shape();
  const int64_t line = sizes.size() == 2 ? row / rows_per_line
                                         : row / rows_ * sizes[1] + row % rows_ / rows_per_line;
  return line * sizes.back() + column / group_size();
}

double QuantizedWeights::unscaled(unsigned code) const {
  constexpr std::array kE2M1{0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0};
  if (scheme.format == GF_FORMAT_E2M1) return code < 8 ? kE2M1.at(code) : -kE2M1.at(code - 8);
  if (scheme.format == GF_FORMAT_INT4) return code;
  if (scheme.format == GF_FORMAT_INT8) return static_cast<int8_t>(code);
  const auto byte = static_cast<uint8_t>(code);
  const auto half = static_cast<uint16_t>(code << 8);
  return scheme.format == GF_FORMAT_E5M2 ? load_element(gf::kF16, &half)
                                         : load_element(gf::kBytes, &byte);
}

unsigned QuantizedWeights::code(int64_t row, int64_t column) const {
  const unsigned byte = byte_at(codes, row * codes.shape().back() + column * scheme.bits() / 8);
  return scheme.bits() == 8 ? byte : column % 2 == 0 ? byte % 16 : byte / 16;
}

void QuantizedWeights::set_code(int64_t row, int64_t column, unsigned code) {
  uint8_t& byte = byte_at(codes, row * codes.shape().back() + column * scheme.bits() / 8);
  byte = scheme.bits() == 8 ? code
         : column % 2 == 0  ? byte / 16 * 16 + code
                            : byte % 16 + code * 16;
}

int QuantizedWeights::zero_point_of(int64_t row, int64_t column) const {
  if (!zero_point) return scheme.format == GF_FORMAT_INT4 ? 8 : 0;
  const int64_t index = table_index(*zero_point, rows_per_zero_point(), row, column);
  if (scheme.zero_points == ZeroPoints::kBytes) return byte_at(*zero_point, index);
  return load_bits<uint32_t>(zero_point->address(index)) >> row % rows_ % 8 * 4 & 15;
}

void QuantizedWeights::set_zero_point(int64_t row, int64_t column, unsigned value) {
  byte_at(zero_point.value(), table_index(zero_point.value(), 1, row, column)) = value;
}

double QuantizedWeights::scale_of(int64_t row, int64_t column) const {
  const double global = global_scale ? global_scale->at(scheme.shared ? 0 : row / rows_) : 1;
  if (!scale) return global;
  const int64_t index = table_index(*scale, rows_per_scale(), row, column);
  if (scheme.recipe != GF_RECIPE_MX) return global * scale->at(index);
  const int byte = byte_at(*scale, index);
  return byte == 255 ? NAN : std::ldexp(1, byte - 127);
}

void QuantizedWeights::set_scale(int64_t row, int64_t column, double value) {
  if (!scale) return global_scale.value().set(scheme.shared ? 0 : row / rows_, value);
  const int64_t index = table_index(*scale, rows_per_scale(), row, column);
  if (!scheme.has_byte_scales()) return scale->set(index, value);
  byte_at(*scale, index) = static_cast<uint8_t>(value);
}

double QuantizedWeights::value(int64_t row, int64_t column) const {
  return (unscaled(code(row, column)) - zero_point_of(row, column)) * scale_of(row, column);
}

void QuantizedWeights::fill(unsigned code, double scale_value) {
  for (int64_t i = 0; i < codes.size(); ++i)
    byte_at(codes, i) = code * (scheme.bits() == 4 ? 17 : 1);
  for (int64_t i = 0; global_scale && i < global_scale->size(); ++i) global_scale->set(i, 1);
  for (int64_t row = 0; row < rows(); ++row) {
    for (int64_t column = 0; column < columns(); column += group_size())
      set_scale(row, column, scale_value);
  }
}

std::vector<std::vector<std::byte>> QuantizedWeights::memory() const {
  std::vector<std::vector<std::byte>> result{codes.memory()};
  for (const auto* const table : {&scale, &global_scale, &zero_point}) {
    if (*table) result.push_back((*table)->memory());
  }
  return result;
}

std::unique_ptr<QuantizedWeights> every_code(const Scheme& scheme, DLDevice device) {
  constexpr int64_t kColumns = 32;
  // Every pair of an 8-bit code and a scale byte would take too long, so those step together.
  const bool in_step = scheme.bits() == 8;
  const int64_t codes = 1 << scheme.bits();
  const int64_t kinds = in_step                                    ? 1
                        : scheme.has_byte_scales()                 ? 256
                        : scheme.zero_points == ZeroPoints::kBytes ? 128
                                                                   : 1;
  auto weights = std::make_unique<QuantizedWeights>(scheme, Shape{codes * kinds, kColumns}, device);
  weights->fill(0, 1);
  for (int64_t row = 0; row < weights->rows(); ++row) {
    const int64_t kind = in_step ? row * 77 % 256 : row / codes;
    const int64_t column = (row + kind) % kColumns;
    if (scheme.has_byte_scales()) weights->set_scale(row, column, kind);
    if (scheme.zero_points == ZeroPoints::kBytes) weights->set_zero_point(row, column, kind);
    weights->set_code(row, column, row % codes);
    if (scheme.recipe == GF_RECIPE_MX && std::abs(weights->value(row, column)) >= 0x1p128)
      weights->set_code(row, column, 1);
  }
  return weights;
}
