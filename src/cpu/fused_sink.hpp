// The quantizing store stage. It sees only lines, so it serves rows and columns alike.
#pragma once

#include <optional>

#include "cpu/fused_source.hpp"

namespace gatefuse::cpu {

// Up to a strip of one line, which starts on a group of scales.
struct Run {
  const std::byte* values;  // in round_to, and zero from the count up to a multiple of 16
  uint32_t expert;
  uint32_t line;
  uint32_t position;
  int count;
};

// Any thread may call it. Signed, so that a negative number in the caller's amax counts as least.
void raise(Amax* target, Amax amax);

// One thread's writer for one output.
class Sink {
 public:
  Sink(const FusedProblem& problem, const Sweep& sweep, int plane);
  Sink(const Sink&) = delete;
  Sink& operator=(const Sink&) = delete;
  ~Sink();  // raises the tensor's amax

  [[nodiscard]] const Output& output() const { return output_; }

  // The largest magnitude of a run, which also counts towards the tensor's.
  Amax measure(const std::byte* values, int count);

  // Finds the scales itself, unless they span more than the run and `shared` is their amax. A scale
  // for the whole line is written if `opens_line`.
  void store(const Lines& lines, const Run& run, std::optional<Amax> shared, bool opens_line);

 private:
  const FusedProblem& problem_;
  const Output& output_;
  Amax* tensor_amax_;
  GlobalScale global_;
  Amax largest_ = 0;
};

}  // namespace gatefuse::cpu
