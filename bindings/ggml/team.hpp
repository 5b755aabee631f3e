#pragma once

#include <functional>

#include "gatefuse/gatefuse.h"
#include "host.hpp"

namespace gatefuse::ggml {

// The threads that run a node: the OpenMP team of ggml's CPU back end, or gatefuse's own pool if
// ggml has none. That team spins between graphs, so a second one would compete for its cores.
class Team {
 public:
  explicit Team(const Host& host);

  // Like ggml's CPU back end, this takes the default for a count that is not positive.
  void resize(int threads) { threads_ = threads > 0 ? threads : GGML_DEFAULT_N_THREADS; }

  // The result points to this object.
  gf_context context();

  // The threads that are spinning when a node arrives, and so cost next to nothing to use.
  [[nodiscard]] int ready_threads() const { return parallel_ != nullptr ? threads_ : 1; }

  // Calls task(i) for each i in [0, count) on those threads, and passes on an exception. Needs
  // more than one of them.
  void for_each(int count, const std::function<void(int)>& task) const;

 private:
  // The entry point that GCC emits for a parallel region. LLVM's runtime has it too.
  using Parallel = void(void (*body)(void*), void* data, unsigned threads, unsigned flags);

  Parallel* parallel_ = nullptr;
  int threads_ = GGML_DEFAULT_N_THREADS;
};

}  // namespace gatefuse::ggml
