// The device ids of stub_card.cpp.
#pragma once

#include <array>

inline constexpr int kHopperCard = 0;
inline constexpr int kAmpereCard = 1;
inline constexpr int kIdleCard = 2;  // a Hopper card that touches no memory

struct OtherCard {
  const char* name;
  int id;
  int major;
  int multiprocessors;
};

inline constexpr std::array kOtherCards{
    OtherCard{"A100", kAmpereCard, 8, 108}, OtherCard{"RTX3090", 3, 8, 82},
    OtherCard{"L4", 4, 8, 58}, OtherCard{"B200", 5, 10, 148}, OtherCard{"RTX5090", 6, 12, 170}};
