// This makes a 64-bit hash of an array, so that the check can tell whether it changed without reading
// it back. Each word is mixed with its own index, and the results are added up in any order.
#include "mix.cuh"

extern "C" __global__ void fingerprint(const unsigned WORD* words, long long count, unsigned long long* total) {
  unsigned long long sum = 0;
  const long long stride = (long long)gridDim.x * blockDim.x;
#pragma unroll 8
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride)
    sum += mix(words[i] + (i + 1) * GOLDEN);
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}
