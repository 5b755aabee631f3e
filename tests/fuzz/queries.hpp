#pragma once

#include "choices.hpp"

// Calls one of the functions that take no tensor.
void fuzz_query(Choices& choices);
