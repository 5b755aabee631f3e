#pragma once

#include "choices.hpp"
#include "memory.hpp"

// Changes one thing about a call, which may or may not make it wrong. Pointers stay honest: they
// are null, or lead to as much as their owner claims.
void spoil(Choices& choices, DescribedCall& call, Placements& placements);
