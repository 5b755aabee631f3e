#include "cpu/decode/loops.hpp"

#include "cpu/loops.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/decode/loops.cpp"
#include <hwy/foreach_target.h>

#include "cpu/decode/multiply-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace gatefuse::cpu::HWY_NAMESPACE {

template <Format kFormat>
constexpr DecodeLoops loops_of() {
  DecodeLoops loops{weights::arrange<kFormat>, weights::Rows<kFormat>::run};
  if constexpr (is_plain(kFormat)) {
    loops.multiply_columns = weights::Columns<kFormat>::run;
  } else {
    loops.dequantize = weights::dequantize<kFormat>;
  }
  return loops;
}

const DecodeLoops& find_decode(Format format) {
  static constexpr DecodeLoops kLoops[] = {loops_of<Format::kF32>(),  loops_of<Format::kF16>(),
                                           loops_of<Format::kBF16>(), loops_of<Format::kE4M3>(),
                                           loops_of<Format::kE5M2>(), loops_of<Format::kInt8>(),
                                           loops_of<Format::kE2M1>(), loops_of<Format::kInt4>()};
  return kLoops[static_cast<int>(format)];
}

}  // namespace gatefuse::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
