// Standard normal numbers made on the device: each is a hash of the seed and its own index.
#include "../common/numbers.cuh"

__device__ inline unsigned long long mix(unsigned long long z) {  // the SplitMix64 finaliser
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

extern "C" __global__ void normal(T* out, Index size, unsigned long long seed) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= size) return;
  const unsigned long long bits = mix(mix(seed) + i * 0x9e3779b97f4a7c15ull);
  const float radius = (float(bits >> 40) + 1) / 16777216, turn = float(bits & 0xffffff) / 16777216;
  out[i] = narrow(sqrtf(-2 * logf(radius)) * cosf(6.2831853f * turn));  // Box and Muller
}
