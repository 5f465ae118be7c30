// SplitMix64 has two parts: a step that visits every 64-bit number, and a hash that scatters them.
#pragma once

constexpr unsigned long long GOLDEN = 0x9e3779b97f4a7c15ull;

__device__ inline unsigned long long mix(unsigned long long z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}
