#include "cpu/quantize/sink.hpp"

#include <hwy/cache_control.h>

#include <algorithm>
#include <cmath>

#include "cpu/strip_io.hpp"

namespace gatefuse::cpu {
namespace {

// The inputs of an output this large push it out of the caches anyway.
constexpr int64_t kBypassElements = int64_t{8} << 20;

// A band's lines lie in many pages, and each store would wait for the page table in turn. This
// reads beside them, since a line that is fetched could not bypass the caches.
void translate_early(const Codes& codes) {
  const int64_t step = std::max<int64_t>(codes.line_stride, kPageBytes);
  for (int64_t at = 0; at < kBand * codes.line_stride; at += step)
    __builtin_prefetch(codes.data + at + kPageBytes / 4, 0, 0);
}

bool positive_and_finite(float x) { return x > 0 && x <= FLT_MAX; }

// int8 has no NaN, and gives zero.
uint32_t encode_any(float value, Dtype format) {
  if (format != Dtype::kInt8) return encode(value, format_of(format));
  return std::isnan(value) ? 0 : std::lrint(value) & 0xFF;
}

// Writes `count` scales, `stride` bytes apart.
template <class Stored>
void scatter_as(const uint32_t* stored, int count, std::byte* target, int64_t stride) {
  if (stride == sizeof(Stored) && count >= 16) {
    std::copy_n(stored, count, reinterpret_cast<Stored*>(target));
    return;
  }
  for (int i = 0; i < count; ++i) *reinterpret_cast<Stored*>(target + i * stride) = stored[i];
}

void scatter(Dtype dtype, const uint32_t* stored, int count, std::byte* target, int64_t stride) {
  if (dtype == Dtype::kF32) return scatter_as<uint32_t>(stored, count, target, stride);
  scatter_as<uint8_t>(stored, count, target, stride);
}

}  // namespace

void raise(Amax* target, Amax amax) {
  Amax seen = __atomic_load_n(target, __ATOMIC_RELAXED);
  while (
      static_cast<int32_t>(seen) < static_cast<int32_t>(amax) &&
      !__atomic_compare_exchange_n(target, &seen, amax, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
}

Sink::Sink(const QuantizeProblem& problem, const Sweep& sweep, int plane)
    : quant_(problem.quant),
      dtype_(problem.round_to),
      loops_(loops().quantize(dtype_, quant_.format)),
      output_(sweep.output_of(problem, plane)),
      tensor_amax_(sweep.measure ? output_.measured : output_.amax),
      global_(sweep.measure ? GlobalScale{} : output_.global(quant_)),
      ordinary_global_(positive_and_finite(global_.scale) && positive_and_finite(global_.inverse)),
      large_(int64_t{problem.rows.count} * problem.output_width >= kBypassElements) {}

Sink::~Sink() {
  if (tensor_amax_ != nullptr) raise(tensor_amax_, largest_);
  if (large_) hwy::FlushStream();
}

const Amax* Sink::measure_rows(const Held& held) {
  largest_ = larger(largest_, loops_.row_amaxes(held, kWholeLine, amaxes_.data()));
  return amaxes_.data();
}

const Amax* Sink::measure_band(const Held& held) {
  largest_ = larger(largest_, loops_.band_amaxes(held, kWholeLine, amaxes_.data()));
  return amaxes_.data();
}

void Sink::store_rows(const Held& held, const Place& place, const Amax* known, Upcoming upcoming) {
  const int shift = quant_.group_shift;
  const int groups = groups_in(held.columns, shift);
  const Amax largest = known != nullptr ? copy_known(known, held.rows)
                                        : loops_.row_amaxes(held, shift, amaxes_.data());
  const bool ordinary = find_scales(held.rows * groups, largest);
  store_row_scales(held, place);

  const Codes codes = codes_at(output_.rowwise, place, held.columns);
  if (ordinary && held.columns % kEncodeStep == 0)
    return loops_.encode_rows(held, shift, multipliers_.data(), codes, upcoming);
  for (int row = 0; row < held.rows; ++row) {
    const std::byte* const values = held.values + row * held.row_stride;
    const float* const multipliers = &multipliers_[row * groups];
    std::byte* const line = codes.data + row * codes.line_stride;
    if (ordinary) {
      std::byte whole[kPatch];
      loops_.encode_rows({values, 0, 1, held.columns}, shift, multipliers, {whole}, upcoming);
      std::memcpy(line, whole, bytes_of(quant_.format, held.columns));
    } else {
      encode_slowly({values, size_of(dtype_), held.columns, multipliers, 1}, line);
    }
  }
}

void Sink::store_band(const Held& held, const Place& place, const Amax* known) {
  const int shift = quant_.group_shift;
  const Codes codes = codes_at(output_.columnwise, place, held.rows);
  if (codes.bypass_caches) translate_early(codes);
  const Amax largest = known != nullptr ? copy_known(known, held.columns)
                                        : loops_.band_amaxes(held, shift, amaxes_.data());
  const bool ordinary = find_scales(groups_in(held.rows, shift) * kBand, largest);
  store_band_scales(held, place);

  if (ordinary && held.columns == kBand && held.rows % kEncodeStep == 0)
    return loops_.encode_band(held, shift, multipliers_.data(), codes);
  std::byte whole[kBand][kTile];
  if (ordinary) loops_.encode_band(held, shift, multipliers_.data(), {whole[0], kTile});
  for (int column = 0; column < held.columns; ++column) {
    std::byte* const line = codes.data + column * codes.line_stride;
    if (ordinary) {
      std::memcpy(line, whole[column], bytes_of(quant_.format, held.rows));
    } else {
      encode_slowly({held.values + column * size_of(dtype_), held.row_stride, held.rows,
                     &multipliers_[column], kBand},
                    line);
    }
  }
}

Amax Sink::copy_known(const Amax* known, int count) {
  Amax largest = 0;
  for (int i = 0; i < count; ++i) largest = larger(largest, amaxes_[i] = known[i]);
  return largest;
}

// Returns whether the vector loops apply. They save much by never meeting a NaN, which an infinity
// or a strange global scale could make too.
bool Sink::find_scales(int count, Amax largest) {
  largest_ = larger(largest_, largest);
  if (largest < kExponentBits && ordinary_global_) {
    loops_.find_scales(quant_, global_, amaxes_.data(), count, multipliers_.data(), stored_.data());
    return true;
  }
  for (int i = 0; i < count; ++i) {
    const Scale scale = scale_for(quant_, amaxes_[i], global_);
    multipliers_[i] = scale.multiplier;
    stored_[i] = scale.stored;
  }
  return false;
}

bool Sink::opens_scale(const Place& place, int line) const {
  return quant_.has_groups() ? quant_.opens_scale(place.line + line, place.position)
                             : place.opens_line && quant_.recipe == Recipe::kToken;
}

// Along a line, scales are evenly spaced at least within each four groups.
void Sink::store_row_scales(const Held& held, const Place& place) const {
  const ExpertScales grid = output_.rowwise.scales;
  const int shift = quant_.group_shift;
  const int groups = groups_in(held.columns, shift);
  const bool even = grid.quad_stride == 4 * grid.group_stride;
  for (int row = 0; row < held.rows && opens_scale(place, row); ++row) {
    for (int done = 0, count = 0; done < groups; done += count) {
      const uint32_t position = place.position + (done << shift);
      count = even ? groups : min_of<int>(groups - done, 4 - (position >> shift) % 4);
      scatter(quant_.scale_dtype, &stored_[row * groups + done], count,
              grid.address(quant_, place.expert, place.line + row, position), grid.group_stride);
    }
  }
}

// A band starts on a multiple of kBand lines, so across them its scales are evenly spaced.
void Sink::store_band_scales(const Held& held, const Place& place) const {
  if (!opens_scale(place, 0)) return;
  const ExpertScales grid = output_.columnwise.scales;
  const int count = quant_.square() ? 1 : held.columns;
  const int64_t stride = grid.address(quant_, 0, 1, 0) - grid.data;
  for (int group = 0; group < groups_in(held.rows, quant_.group_shift); ++group) {
    const uint32_t position = place.position + (group << quant_.group_shift);
    scatter(quant_.scale_dtype, &stored_[group * kBand], count,
            grid.address(quant_, place.expert, place.line, position), stride);
  }
}

Codes Sink::codes_at(const Lines& lines, const Place& place, int count) const {
  std::byte* const data = lines.address(quant_.format, place.expert, place.line, place.position);
  const uintptr_t ends =
      reinterpret_cast<uintptr_t>(data) | lines.line_stride | bytes_of(quant_.format, count);
  return {data, lines.line_stride, large_ && ends % kLineBytes == 0};
}

void Sink::encode_slowly(const Line& line, std::byte* codes) const {
  const auto code = [&](int i) {
    const float value = load_float(line.values + i * line.value_stride, dtype_);
    const float multiplier = line.multipliers[(i >> quant_.group_shift) * line.multiplier_stride];
    return encode_any(value * multiplier, quant_.format);
  };
  for (int i = 0; i < bytes_of(quant_.format, line.count); ++i) {
    codes[i] = static_cast<std::byte>(
        quant_.format == Dtype::kE2M1 ? code(2 * i) | code(2 * i + 1) << 4 : code(i));
  }
}

}  // namespace gatefuse::cpu
