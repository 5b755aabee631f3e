#include "oracle.hpp"

#include <algorithm>

#include "adapter_oracle.hpp"

namespace {

constexpr int64_t kWeightBlock = 128;

// A row of one expert.
struct Visit {
  int64_t token;
  int64_t choice;  // its place in top_k_index
};

// Offsets are clamped to between the one before and the number of rows, and counts to the capacity.
std::vector<std::vector<Visit>> visits_of(const Layer& layer) {
  const LayerCase& c = layer.c;
  std::vector<std::vector<Visit>> visits(c.expert_count());
  const auto given = [&](int64_t index, int64_t least, int64_t most) -> int64_t {
    return std::clamp<double>(layer.routing.value().at(index), least, most);
  };
  if (c.form == Form::kRouted) {
    for (int64_t choice = 0; choice < c.token_count() * c.top_k; ++choice) {
      const int64_t expert = given(choice, -1, c.experts);
      if (expert >= 0 && expert < c.experts) visits[expert].push_back({choice / c.top_k, choice});
    }
    return visits;
  }
  int64_t begin = 0;
  int64_t end = c.form == Form::kSorted ? given(0, 0, c.token_count()) : c.token_count();
  for (int64_t expert = 0; expert < c.expert_count(); ++expert) {
    if (c.form == Form::kSorted) {
      begin = end;
      end = given(expert + 1, begin, c.token_count());
    } else if (c.form == Form::kCounted) {
      begin = expert * c.tokens[0];
      end = begin + given(expert, 0, c.tokens[0]);
    }
    for (int64_t token = begin; token < end; ++token) visits[expert].push_back({token, 0});
  }
  return visits;
}

// Adds one expert's share to every result. "Preact" is the gates and then any ups.
class ExpertOracle {
 public:
  ExpertOracle(const Layer& layer, int64_t expert, const std::vector<Visit>& visits, bool decodes,
               Expected& sums)
      : layer_(layer),
        c_(layer.c),
        decodes_(decodes),
        expert_(expert),
        visits_(visits),
        rows_(std::ssize(visits)),
        width_(c_.intermediate_size),
        preact_width_(width_ * (c_.gated() ? 2 : 1)),
        sums_(sums),
        x_(gather(input(kX), c_.hidden_size)),
        w_preact_(preact_width_, c_.hidden_size),
        w_down_(c_.has_down() ? c_.outputs : 0, width_) {
    for_each_preact_weight([&](int64_t row, int64_t column, Part part, int64_t index) {
      w_preact_(row, column) = {input(part).at(index)};
    });
    for_each_down_weight([&](int64_t row, int64_t column, int64_t index) {
      w_down_(row, column) = {input(kWDown).at(index)};
    });
  }

  // Returns the preact.
  Matrix forward() {
    Matrix preact = times_transposed(lines(x_), squares(w_preact_));
    if (bias_follows_rounding()) preact = rounded(preact, c_.dtype);
    for (int64_t column = 0; c_.biases && column < preact_width_; ++column) {
      const auto [part, index] = bias_place(column);
      for (int64_t row = 0; row < rows_; ++row)
        preact(row, column) = preact(row, column) + Bounded{input(part).at(index)};
    }
    for (const auto& [adapter, places] : first_adapters()) {
      const Matrix term = adapter.term(x_);
      for (const auto& [column, output] : places) {
        for (int64_t row = 0; row < rows_; ++row)
          preact(row, column) = preact(row, column) + term(row, output);
      }
    }
    preact = rounded(preact, c_.dtype);
    Matrix y = hidden_ = hidden_of(preact);
    if (c_.has_down()) y = times_transposed(lines(y), squares(w_down_));
    if (has(kDownA)) y = y + AdapterOracle(layer_, 2).term(hidden_);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t column = 0; column < y.columns; ++column) {
        Bounded value = y(row, column);
        if (has(kDownBias)) value = maybe_rounded(value, c_.dtype) + down_bias(column);
        if (routed()) value = maybe_rounded(value, c_.dtype) * routing_weight(row);
        add(sums_.y, visits_[row].token * y.columns + column, value);
      }
    }
    return preact;
  }

  void backward(const Matrix& preact) {
    const Matrix dy = gather(layer_.dy, layer_.dy.shape().back());
    Matrix dhidden = dy;
    if (c_.has_down()) {
      through_down(dy, preact);
      dhidden = times_transposed(lines(dy), squares(transposed(w_down_)));
      if (has(kDownA))
        dhidden =
            dhidden + AdapterOracle(layer_, 2).backward(hidden_of(preact), hidden_, dy, sums_);
      dhidden = stored(dhidden);
    }
    const Matrix dpreact = through_activation(dhidden, preact);
    bias_gradients(maybe_rounded(dpreact, c_.dtype));
    through_preact(stored(dpreact));
  }

 private:
  struct Place {
    Part part;
    int64_t index;
  };

  bool has(Part part) const { return layer_.inputs[part].has_value(); }
  const GuardedTensor& input(Part part) const { return layer_.inputs[part].value(); }
  bool routed() const { return c_.form == Form::kRouted; }

  // A lent grouped GEMM is fast only in its own type. The library's own kernels round once.
  bool bias_follows_rounding() const {
    const bool grouped = c_.device.device_type != kDLCPU && (routed() || c_.form == Form::kSorted);
    const bool in_bf16 =
        c_.dtype.code == kDLBfloat && (c_.features & GF_MATMUL_HALF) != 0 && !c_.fp8;
    const bool preferred = (c_.features & GF_MATMUL_ALLOCATES) != 0 && c_.path == GF_PATH_AUTO &&
                           c_.hidden_size % 8 == 0 && width_ % 8 == 0;
    return grouped && in_bf16 && !decodes_ && (preferred || c_.path == GF_PATH_UNFUSED);
  }

  // The operands of a GEMM.
  Matrix lines(const Matrix& matrix) const { return c_.fp8 ? through_fp8(matrix, 1) : matrix; }
  Matrix squares(const Matrix& w) const { return c_.fp8 ? through_fp8(w, kWeightBlock) : w; }

  // What a quantizer takes is always rounded first.
  Matrix stored(const Matrix& matrix) const {
    return c_.fp8 ? rounded(matrix, c_.dtype) : maybe_rounded(matrix, c_.dtype);
  }

  Bounded routing_weight(int64_t row) const {
    return {routed() ? input(kTopKWeights).at(visits_[row].choice) : 1};
  }
  Bounded row_scale(int64_t row) const {
    return {has(kRowScale) ? input(kRowScale).at(visits_[row].token) : 1};
  }
  Bounded down_bias(int64_t column) const {
    return {input(kDownBias).at(expert_ * c_.outputs + column)};
  }

  static void add(std::vector<Bounded>& sums, int64_t index, Bounded value) {
    sums.at(index) = sums.at(index) + value;
  }

  Matrix gather(const GuardedTensor& tensor, int64_t columns) const {
    Matrix result(rows_, columns);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t column = 0; column < columns; ++column)
        result(row, column) = {tensor.at(visits_[row].token * columns + column)};
    }
    return result;
  }

  // The tensor, and the row of it, that make a column of the preact.
  Place weight_row(int64_t column) const {
    const int64_t up = column / width_;
    const int64_t j = column % width_;
    if (c_.layout == GF_LAYOUT_SPLIT) return {up != 0 ? kWUp : kWGate, j};
    if (c_.layout == GF_LAYOUT_SWAPPED) return {kWGate, (1 - up) * width_ + j};
    return {kWGate, c_.layout == GF_LAYOUT_PAIRS ? 2 * j + up : column};
  }

  // Each with the columns of the preact that it adds to, and its own output for each of those.
  using Places = std::vector<std::pair<int64_t, int64_t>>;
  std::vector<std::pair<AdapterOracle, Places>> first_adapters() const {
    std::vector<std::pair<AdapterOracle, Places>> found;
    for (const int projection : {0, 1}) {
      if (!has(adapter_part(projection, 0))) continue;
      Places places;
      for (int64_t column = 0; column < preact_width_; ++column) {
        const auto [part, row] = weight_row(column);
        if (part == kWGate + projection) places.emplace_back(column, row);
      }
      found.emplace_back(AdapterOracle(layer_, projection), places);
    }
    return found;
  }

  int64_t weight_rows() const { return c_.layout == GF_LAYOUT_SPLIT ? width_ : preact_width_; }

  Place bias_place(int64_t column) const {
    const auto [part, row] = weight_row(column);
    return {part == kWUp ? kUpBias : kGateBias,
            (c_.shared_biases ? 0 : expert_ * weight_rows()) + row};
  }

  int64_t weight_index(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    return expert_ * rows * columns +
           (c_.transposed ? column * rows + row : row * columns + column);
  }

  template <class Visitor>
  void for_each_preact_weight(Visitor visit) const {
    for (int64_t row = 0; row < preact_width_; ++row) {
      const auto [part, own_row] = weight_row(row);
      for (int64_t column = 0; column < c_.hidden_size; ++column)
        visit(row, column, part, weight_index(own_row, weight_rows(), column, c_.hidden_size));
    }
  }

  template <class Visitor>
  void for_each_down_weight(Visitor visit) const {
    for (int64_t row = 0; row < w_down_.rows; ++row) {
      for (int64_t column = 0; column < width_; ++column)
        visit(row, column, weight_index(row, c_.outputs, column, width_));
    }
  }

  std::pair<Factor, Factor> factors(const Matrix& preact, int64_t row, int64_t j) const {
    return {gate_factor(c_.act, preact(row, j)),
            c_.gated() ? up_factor(c_.act, preact(row, width_ + j)) : Factor{{1}, {0}}};
  }

  Matrix hidden_of(const Matrix& preact, bool weighted = false) const {
    Matrix hidden(rows_, width_);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t j = 0; j < width_; ++j) {
        const auto [f, v] = factors(preact, row, j);
        hidden(row, j) = f.value * v.value * (weighted ? routing_weight(row) : row_scale(row));
      }
    }
    return stored(hidden);
  }

  Matrix weight_gradient(const Matrix& dout, const Matrix& in) const {
    return sum_over_tokens(c_, lines(transposed(dout)), lines(transposed(in)), c_.dtype);
  }

  void through_down(const Matrix& dy, const Matrix& preact) {
    Matrix weighted = dy;
    for (int64_t row = 0; routed() && row < rows_; ++row) {
      for (int64_t column = 0; column < dy.columns; ++column) {
        weighted(row, column) = maybe_rounded(dy(row, column) * routing_weight(row), c_.dtype);
        if (has(kDownBias))
          add(sums_.gradients[kTopKWeights], visits_[row].choice,
              dy(row, column) * down_bias(column));
      }
    }
    // Only in FP8 does it show which operand carries the routing weight.
    const Matrix dw = routed() && c_.fp8 ? weight_gradient(dy, hidden_of(preact, true))
                                         : weight_gradient(weighted, hidden_of(preact));
    for_each_down_weight([&](int64_t row, int64_t column, int64_t index) {
      add(sums_.gradients[kWDown], index, dw(row, column));
    });
    const Matrix dbias = column_sums(weighted);
    for (int64_t column = 0; has(kDownBias) && column < dy.columns; ++column)
      add(sums_.gradients[kDownBias], expert_ * c_.outputs + column, dbias(0, column));
  }

  Matrix through_activation(const Matrix& dhidden, const Matrix& preact) {
    Matrix dpreact(rows_, preact_width_);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t j = 0; j < width_; ++j) {
        const auto [f, v] = factors(preact, row, j);
        const Bounded scaled = dhidden(row, j) * row_scale(row) * routing_weight(row);
        dpreact(row, j) = scaled * f.slope * v.value;
        if (c_.gated()) dpreact(row, width_ + j) = scaled * f.value * v.slope;
        const Bounded dfactor = dhidden(row, j) * f.value * v.value;
        if (has(kRowScale)) add(sums_.gradients[kRowScale], visits_[row].token, dfactor);
        if (routed()) add(sums_.gradients[kTopKWeights], visits_[row].choice, dfactor);
      }
    }
    return dpreact;
  }

  void bias_gradients(const Matrix& dpreact) {
    const Matrix dbias = column_sums(dpreact);
    for (int64_t column = 0; c_.biases && column < preact_width_; ++column) {
      const auto [part, index] = bias_place(column);
      add(sums_.gradients[part], index, dbias(0, column));
    }
  }

  void through_preact(const Matrix& dpreact) {
    const Matrix dw = weight_gradient(dpreact, x_);
    for_each_preact_weight([&](int64_t row, int64_t column, Part part, int64_t index) {
      add(sums_.gradients[part], index, dw(row, column));
    });
    // The gates' share may be stored before the ups' is added to it.
    Matrix dx = times_transposed(lines(dpreact), squares(transposed(w_preact_)), c_.gated() ? 1 : 0,
                                 c_.dtype);
    Matrix terms(rows_, c_.hidden_size);
    for (const auto& [adapter, places] : first_adapters()) {
      Matrix doutputs(rows_, weight_rows());
      for (const auto& [column, output] : places) {
        for (int64_t row = 0; row < rows_; ++row) doutputs(row, output) = dpreact(row, column);
      }
      terms = stored(terms + adapter.backward(x_, x_, doutputs, sums_));
    }
    // The adapters' terms come first, and so are a part of the sum that is stored between the
    // halves.
    if (has(kGateA) || has(kUpA)) dx = dx + stored(terms);
    if (routed()) dx = maybe_rounded(dx, c_.dtype);
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t column = 0; column < dx.columns; ++column)
        add(sums_.gradients[kX], visits_[row].token * dx.columns + column, dx(row, column));
    }
  }

  const Layer& layer_;
  const LayerCase& c_;
  bool decodes_;
  int64_t expert_;
  const std::vector<Visit>& visits_;
  int64_t rows_;
  int64_t width_;
  int64_t preact_width_;
  Expected& sums_;
  Matrix x_;
  Matrix w_preact_;
  Matrix w_down_;
  Matrix hidden_;
};

}  // namespace

Matrix sum_over_tokens(const LayerCase& c, const Matrix& a, const Matrix& b, DLDataType dtype) {
  const int64_t chunks = c.chunk_tokens != 0 ? (a.columns - 1) / c.chunk_tokens + 1 : 1;
  return times_transposed(a, b, chunks <= 4 ? chunks - 1 : 0, dtype);
}

Expected oracle(const Layer& layer) {
  Expected sums{std::vector<Bounded>(layer.y.size())};
  for (const Part part : layer.parts())
    sums.gradients[part].resize(layer.inputs[part].value().size());
  const auto visits = visits_of(layer);
  const bool decodes = layer.forward_plan().kernel == GF_KERNEL_DECODE;
  for (int64_t expert = 0; expert < std::ssize(visits); ++expert) {
    if (visits[expert].empty()) continue;
    ExpertOracle one(layer, expert, visits[expert], decodes, sums);
    Matrix preact = one.forward();
    if (layer.c.save == GF_SAVE_NOTHING) continue;
    if (layer.c.save == GF_SAVE_FP8) preact = through_fp8(preact, 1);
    // Only an FP8 layer activates the saved bytes as they are. Others restore the layer's type.
    one.backward(layer.c.fp8 ? preact : rounded(preact, layer.c.dtype));
  }
  return sums;
}

void expect_right_results(Layer& layer, const Expected& expected) {
  EXPECT_TRUE(matches(layer.y, expected.y)) << "in y";
  if (layer.c.save == GF_SAVE_NOTHING) return;
  for (const Part part : kParts) {
    if (layer.gradient_field(part) == nullptr) continue;
    EXPECT_TRUE(matches(layer.gradients[part].value(), expected.gradients[part]))
        << "in the gradient of " << kPartNames[part];
  }
}

void check_layer(const LayerCase& c) {
  SCOPED_TRACE(c);
  try {
    Layer layer(c);
    layer.forward();
    if (c.save != GF_SAVE_NOTHING) layer.backward();
    expect_right_results(layer, oracle(layer));
  } catch (const gf::Error& error) {
    ADD_FAILURE() << error.what();
  }
}
