// The quantizing store stage: finds the scales of held values, and writes them with the codes.
#pragma once

#include "cpu/quantize/source.hpp"

namespace gatefuse::cpu {

// Where the first of some lines goes. It starts on a group of scales.
struct Place {
  uint32_t expert;
  uint32_t line;
  uint32_t position;
  bool opens_line;  // then a scale for the whole line is written
};

// Any thread may call it. Signed, so that a negative number in the caller's amax counts as least.
void raise(Amax* target, Amax amax);

// One thread's writer for one output. It takes the rows of a patch, or a band of a tile. Values are
// in round_to, and a group that is cut short is filled with zeros.
class Sink {
 public:
  Sink(const QuantizeProblem& problem, const Sweep& sweep, int plane);
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  ~Sink();  // raises the tensor's amax

  [[nodiscard]] const Output& output() const { return output_; }

  // The largest magnitude of each line. They also count towards the tensor's.
  const Amax* measure_rows(const Held& held);
  const Amax* measure_band(const Held& held);

  // These find the scales themselves, unless those span more than is held. Then each line is one
  // group, and `known` has its amax.
  void store_rows(const Held& held, const Place& place, const Amax* known, Upcoming upcoming);
  void store_band(const Held& held, const Place& place, const Amax* known);

 private:
  static constexpr int kMaxGroups = kPatch / 16;
  static_assert(kMaxGroups >= kTile, "measure_rows takes a whole tile too");

  // One line of values and its multipliers, each with the step to the next.
  struct Line {
    const std::byte* values;
    int64_t value_stride;
    int count;
    const float* multipliers;
    int multiplier_stride;
  };

  Amax copy_known(const Amax* known, int count);
  bool find_scales(int count, Amax largest);
  [[nodiscard]] bool opens_scale(const Place& place, int line) const;
  void store_row_scales(const Held& held, const Place& place) const;
  void store_band_scales(const Held& held, const Place& place) const;
  [[nodiscard]] Codes codes_at(const Lines& lines, const Place& place, int count) const;
  void encode_slowly(const Line& line, std::byte* codes) const;

  // Of the groups of the rows or the band in hand.
  alignas(kVectorAlignment) std::array<Amax, kMaxGroups + kGroupStep> amaxes_{};
  alignas(kVectorAlignment) std::array<float, kMaxGroups + kGroupStep> multipliers_{};
  alignas(kVectorAlignment) std::array<uint32_t, kMaxGroups + kGroupStep> stored_{};

  const Quant quant_;
  const Dtype dtype_;
  const QuantizeLoops& loops_;
  const Output& output_;
  Amax* tensor_amax_;
  GlobalScale global_;
  bool ordinary_global_;
  bool large_;
  Amax largest_ = 0;
};

}  // namespace gatefuse::cpu
