// Which rows reach which expert when a layer decodes, and what must never pass between them.

#include <cmath>

#include "../core/elements.hpp"
#include "decoding_layer.hpp"

namespace {

using Experts = OnEachDevice;
using List = std::vector<int64_t>;

LayerCase small_case(Form form, DLDevice device, int64_t tokens, int64_t experts) {
  LayerCase c = decoding_case(form, device);
  c.tokens = {tokens};
  c.experts = experts;
  c.hidden_size = c.intermediate_size = c.outputs = 8;
  return c;
}

// With more experts than rows, a GPU's blocks start from the rows. It keeps those of 3 tokens
// apart.
TEST_P(Experts, AnIdOfNoExpertAddsNothing) {
  for (const DLDataType index_dtype : {gf::kInt32, gf::kInt64}) {
    // The low half of these is an expert's id.
    const int64_t far = index_dtype.bits == 64 ? (int64_t{1} << 32) + 1 : INT32_MAX;
    const int64_t below = index_dtype.bits == 64 ? INT64_MIN : INT32_MIN;
    for (const int64_t experts : {4, 9}) {
      for (const List& ids :
           {List{2, -1, 0, 2, experts, 0}, List(6, -1), List{far, 3, below, far, 1, 50}}) {
        SCOPED_TRACE(testing::PrintToString(ids));
        for (const int64_t tokens : {3, 6}) {
          LayerCase c = small_case(Form::kRouted, device(), tokens, experts);
          c.top_k = 6 / tokens;
          c.routing = ids;
          c.index_dtype = index_dtype;
          DecodingLayer(c, {}).check();
        }
      }
    }
  }
}

TEST_P(Experts, OffsetsAreClampedAndOtherRowsBecomeZero) {
  for (const int64_t tokens : {3, 11}) {
    for (const List& offsets :
         {List{0, 2, 2, 2, 11}, List{0, 0, 0, 0, 0}, List{-5, 1, 8, 9, 99}, List{1, 9, 4, 10, 10},
          List{INT32_MIN, 2, INT32_MIN, INT32_MAX, 7}}) {
      SCOPED_TRACE(testing::PrintToString(offsets));
      LayerCase c = small_case(Form::kSorted, device(), tokens, 4);
      c.routing = offsets;
      c.down = offsets[0] != 1;
      DecodingLayer(c, {}).check();
    }
  }
}

TEST_P(Experts, FewRowsFindTheirsAmongManyExperts) {
  for (const Form form : {Form::kSorted, Form::kRouted})
    DecodingLayer(small_case(form, device(), 5, 300), {}).check();
}

TEST_P(Experts, OneExpertTakesAllRowsWithTheSameBitsEachTime) {
  for (const int64_t experts : {2, 30}) {
    LayerCase c = small_case(Form::kRouted, device(), 5, experts);
    c.top_k = 4;
    c.routing = List(20, 1);
    DecodingLayer layer(c, {});
    layer.check();
    const auto first = layer.y.bits();
    layer.run();
    EXPECT_TRUE(layer.y.bits() == first);
  }
}

// A GPU searches 65,536 ids at a time.
TEST_P(Experts, ALongIndexIsSearchedToItsEnd) {
  LayerCase c = small_case(Form::kRouted, device(), 65, 3);
  c.top_k = 1024;
  c.index_dtype = gf::kInt64;
  c.routing = List(65 * 1024, (int64_t{1} << 32) + 1);
  for (size_t i = 0; i < c.routing.size(); i += 997) c.routing[i] = i % 2;
  c.routing[65535] = c.routing[65536] = 0;
  c.routing.back() = 2;
  DecodingLayer(c, {}).check();
}

// A GPU lists 1024 rows of an expert at a time.
TEST_P(Experts, AnExpertMayHaveMoreRowsThanAList) {
  LayerCase c = small_case(Form::kRouted, device(), 9, 2);
  c.top_k = 128;
  c.routing = List(9 * 128, 1);
  for (size_t i = 0; i < c.routing.size(); i += 101) c.routing[i] = 0;
  DecodingLayer(c, {}).check();
}

// On a GPU one block adds up a token's choices, in several slices if the rows are long.
TEST_P(Experts, OneTokenHasAnyNumberOfChoices) {
  for (const int64_t top_k : {1, 3, 10, 11}) {
    for (const Scheme& scheme : {kTensorFp8, kInt4Bytes}) {
      LayerCase c = decoding_case(Form::kRouted, device(), gf::kBF16, scheme);
      c.tokens = {1};
      c.top_k = top_k;
      c.hidden_size = 32;
      c.intermediate_size = top_k == 3 ? 1024 : 32;
      DecodingLayer(c, scheme).check();
    }
  }
}

TEST_P(Experts, TheIndexMayBeASlice) {
  for (const int64_t tokens : {2, 5, 70}) {
    DecodingLayer layer(small_case(Form::kRouted, device(), tokens, 4), {});
    GuardedTensor index(gf::kInt64, {tokens, 2}, device(), Strides::kPadded);
    for (int64_t i = 0; i < index.size(); ++i) index.set(i, layer.routing.value().at(i));
    layer.mlp.top_k_index = index.get();
    layer.check();
  }
}

// Token t has expert t % 3 alone, so the two of one expert share their multiplies.
TEST_P(Experts, ANanReachesNoOtherTokenOrExpert) {
  for (const std::optional<Scheme>& scheme : {std::optional<Scheme>(), std::optional(kMxFp8)}) {
    for (const int64_t tokens : {4, 6, 12}) {
      LayerCase c = decoding_case(Form::kRouted, device(), gf::kBF16, scheme);
      c.tokens = {tokens};
      c.top_k = 1;
      for (int64_t token = 0; token < tokens; ++token) c.routing.push_back(token % 3);
      DecodingLayer layer(c, scheme);
      layer.run();
      std::vector<double> clean(layer.y.size());
      for (int64_t i = 0; i < layer.y.size(); ++i) clean[i] = layer.y.at(i);

      // These lie right behind the rows of a clean token and a clean expert.
      layer.inputs[kX].value().set(3 * c.hidden_size, NAN);
      if (scheme) {
        layer.weights(kWUp).set_code(2 * c.intermediate_size, 0, 0x7F);
        layer.weights(kWDown).set_scale(2 * c.outputs, 0, 255);
      } else {
        layer.inputs[kWUp].value().set(2 * c.intermediate_size * c.hidden_size, NAN);
      }
      layer.run();
      for (int64_t i = 0; i < layer.y.size(); ++i) {
        const int64_t token = i / c.outputs;
        ASSERT_FALSE(std::isnan(clean[i]));
        ASSERT_PRED2(is_same, layer.y.at(i), token == 3 || token % 3 == 2 ? NAN : clean[i]) << i;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Decode, Experts, testing::ValuesIn(host_devices()), device_name);

}  // namespace
