#include "core/overlap.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace gatefuse {
namespace {

// Searches for counts, each within its bounds, whose sum of count * step lies in a given range.
class SumSearch {
 public:
  void add(int64_t step, int64_t least, int64_t most) {
    if (step < 0) return add(-step, -most, -least);
    base_ += step * least;
    if (step == 0 || most == least) return;
    // Terms stay sorted with the largest step first, and equal steps are one term.
    int place = 0;
    while (place < count_ && terms_[place].step > step) ++place;
    if (place == count_ || terms_[place].step != step) {
      Term moved{step, 0};
      for (int i = place; i < count_; ++i) std::swap(moved, terms_[i]);
      terms_[count_++] = moved;
    }
    terms_[place].most += most - least;
    reach_ += step * (most - least);
  }

  bool reaches(int64_t low, int64_t high) { return search(0, reach_, low - base_, high - base_); }

 private:
  struct Term {
    int64_t step;
    int64_t most;
  };

  // `reach` is the largest sum of the terms from `index` on.
  bool search(int index, int64_t reach, int64_t low, int64_t high) {
    if (high < 0 || low > reach) return false;
    if (index == count_ || --budget_ < 0) return true;
    const auto [step, most] = terms_[index];
    const int64_t rest = reach - step * most;
    const int64_t last = std::min(most, high / step);
    for (int64_t n = ceil_div(std::max<int64_t>(low - rest, 0), step); n <= last; ++n) {
      if (search(index + 1, rest, low - n * step, high - n * step)) return true;
    }
    return false;
  }

  std::array<Term, size_t{2} * kMaxDims> terms_;
  int count_ = 0;
  int64_t base_ = 0;
  int64_t reach_ = 0;
  int budget_ = 1 << 22;  // tens of milliseconds; ordinary views take under ten steps
};

// The address of the first byte, and of the one after the last.
std::pair<uintptr_t, uintptr_t> bounds(const Region& region) {
  auto first = reinterpret_cast<uintptr_t>(region.data);
  uintptr_t end = first + region.element_bytes;
  for (size_t dim = 0; dim < region.sizes.size(); ++dim) {
    const int64_t reach = region.stride_bytes[dim] * (region.sizes[dim] - 1);
    (reach < 0 ? first : end) += reach;
  }
  return {first, end};
}

bool overlap(const Region& a, const Region& b) {
  const auto [a_first, a_end] = bounds(a);
  const auto [b_first, b_end] = bounds(b);
  if (a_end <= b_first || b_end <= a_first) return false;

  // Two elements overlap if a's address minus b's lies in (-a's size, b's size).
  SumSearch difference;
  for (size_t dim = 0; dim < a.sizes.size(); ++dim) {
    difference.add(a.stride_bytes[dim], 0, a.sizes[dim] - 1);
  }
  for (size_t dim = 0; dim < b.sizes.size(); ++dim) {
    difference.add(-b.stride_bytes[dim], 0, b.sizes[dim] - 1);
  }
  const int64_t gap = b.data - a.data;
  return difference.reaches(gap - a.element_bytes + 1, gap + b.element_bytes - 1);
}

bool overlaps_itself(const Region& region) {
  // Two distinct indices first differ in some dimension, and may differ freely after it.
  for (size_t first = 0; first < region.sizes.size(); ++first) {
    if (region.sizes[first] == 1) continue;
    SumSearch difference;
    difference.add(region.stride_bytes[first], 1, region.sizes[first] - 1);
    for (size_t dim = first + 1; dim < region.sizes.size(); ++dim) {
      difference.add(region.stride_bytes[dim], 1 - region.sizes[dim], region.sizes[dim] - 1);
    }
    if (difference.reaches(1 - region.element_bytes, region.element_bytes - 1)) return true;
  }
  return false;
}

Region region_of(const Tensor& tensor) {
  const auto rank = static_cast<size_t>(tensor.shape.rank);
  return {tensor.data,
          size_of(tensor.dtype),
          {tensor.shape.sizes.data(), rank},
          {tensor.stride_bytes.data(), rank}};
}

}  // namespace

void require_apart(const Region& output, const char* output_name, const Region& other,
                   const char* other_name) {
  if (!overlap(output, other)) return;
  refuse(
      "the output ", output_name, " overlaps ", other_name, ". An output must be apart from every ",
      "other tensor or, in a call that has no quantized tensor, exactly the memory of an input. ",
      "Give it a buffer of its own.");
}

void require_distinct_elements(const Region& output, const char* name) {
  if (!overlaps_itself(output)) return;
  refuse("the output ", name, " overlaps itself: its strides give two elements one address. ",
         "Pass a tensor that is not expanded or broadcast.");
}

void require_apart(const Tensor& output, const Tensor& other) {
  if (output.elements == 0 || other.elements == 0) return;
  require_apart(region_of(output), output.name, region_of(other), other.name);
}

void require_distinct_elements(const Tensor& output) {
  if (output.elements > 0) require_distinct_elements(region_of(output), output.name);
}

bool coincide(const Region& a, const Region& b) {
  return a.data == b.data && a.element_bytes == b.element_bytes &&
         std::ranges::equal(a.sizes, b.sizes) && std::ranges::equal(a.stride_bytes, b.stride_bytes);
}

}  // namespace gatefuse
