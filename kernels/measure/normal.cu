// This makes standard normal numbers on the device. Each is a hash of the seed and its own index.
#include "../common/numbers.cuh"
#include "mix.cuh"

extern "C" __global__ void normal(T* out, Index size, unsigned long long seed) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= size) return;
  const unsigned long long bits = mix(mix(seed) + i * GOLDEN);
  const float radius = (float(bits >> 40) + 1) / 16777216;
  const float turn = float(bits & 0xffffff) / 16777216;
  out[i] = narrow(sqrtf(-2 * logf(radius)) * cosf(6.2831853f * turn));  // This is the Box-Muller transform.
}
