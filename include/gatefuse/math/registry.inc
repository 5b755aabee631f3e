// Defines the activations for the includer's `Real`, and finds them without a second list.

#include "gatefuse/math/functions.inc"

template <int kId>
struct Definition {};

#include "gatefuse/math/activations.inc"

#ifdef GATEFUSE_CUSTOM_ACTIVATIONS
#include GATEFUSE_CUSTOM_ACTIVATIONS
#endif

template <int kId>
concept Defined = requires {
  Definition<kId>::kInfo;
};

// The id after kId, or 0 after the last.
template <int kId>
inline constexpr int kNextId = Defined<kId + 1>                                 ? kId + 1
                               : kId < kFirstCustomId&& Defined<kFirstCustomId> ? kFirstCustomId
                                                                                : 0;

// Calls visitor(Definition<id>{}). The id has been validated, so the last one needs no test.
template <int kId = 1, class Visitor>
GF_INLINE void visit_activation(int id, Visitor&& visitor) {
  if constexpr (kNextId<kId> != 0) {
    if (id != kId) return visit_activation<kNextId<kId>>(id, visitor);
  }
  visitor(Definition<kId>{});
}
