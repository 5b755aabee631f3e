// How the fuzzer judges a status, and its count of the calls that ran and that were refused.
#pragma once

#include <string>

#include "gatefuse/gatefuse.h"

// Aborts, which makes libFuzzer save the input.
void require(bool holds, const std::string& rule);

// Replaces this thread's message with one that no other entry could have left.
void forget_last_error();

// A refusal has a status that the header names, and a message from `entry` that ends.
void judge(const char* entry, gf_status status);

void count(const char* entry, gf_status status);

// Prints the counts, and says whether each entry both ran and refused.
bool report_counts();
