// ggml's GLU nodes as calls of gf_forward.
#pragma once

#include <array>

#include "gatefuse/ggml.hpp"
#include "host.hpp"
#include "team.hpp"

namespace gatefuse::ggml {

struct Variant;

class Glu {
 public:
  explicit Glu(const Host& host);

  [[nodiscard]] bool can_run(const ggml_tensor& node) const;

  // Whether a node that can run should finish sooner here than on ggml's CPU back end.
  [[nodiscard]] bool is_faster(const ggml_tensor& node) const;

  // Throws gf::Error.
  void run(const ggml_tensor& node, Team& team) const;

 private:
  struct Known {
    const Variant* variant;
    int32_t activation_id;
  };

  [[nodiscard]] const Known& find(const ggml_tensor& node) const;
  [[nodiscard]] gf::ggml::detail::Form form(const ggml_tensor& node) const;

  std::array<Known, GGML_GLU_OP_COUNT> known_{};
};

}  // namespace gatefuse::ggml
