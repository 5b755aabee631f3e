// An input is a list of choices. libFuzzer's own mutations shift that list and keep it short, so
// that the last choices, which spoil the call, would nearly always be zero.

#include <algorithm>
#include <cstdint>
#include <random>

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  const auto any_byte = [&] { return static_cast<uint8_t>(random() >> 8); };
  const size_t length = std::min<size_t>(max_size, 112);  // enough for every choice of a call
  size_t kept = random() % 3 == 0 ? random() % length : length;
  // A query takes only the first few choices, which the other changes seldom reach.
  if (random() % 8 == 0) kept = 0;
  std::generate(data + std::min(size, kept), data + length, any_byte);
  for (auto changes = 1 + random() % 3; changes > 0; --changes)
    data[random() % length] = any_byte();
  return length;
}
