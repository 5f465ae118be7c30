// The discussion's two designs share the thread's number, and backward's work for one output.
// COUNTER is a 32-bit int, as in Thinc, unless the array is too large for one.
#pragma once
#include "../common/numbers.cuh"

__device__ inline COUNTER thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline COUNTER thread_count() { return gridDim.x * blockDim.x; }

// The host has cleared dx, so only the chosen piece is written. A choice out of range writes nothing.
__device__ inline void route(const T* dy, const int* which, T* dx, COUNTER output, int pieces) {
  const int chosen = which[output];
  const T gradient = dy[output];
  if (chosen >= 0 && chosen < pieces) dx[output * pieces + chosen] = gradient;
}
