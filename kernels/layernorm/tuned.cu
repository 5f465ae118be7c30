// This layernorm holds the row in registers, those of a whole cluster if it is long. So it makes
// one read and one write.
#include "normalise.cuh"

// Weights are not needed until a row has been reduced, which is late to start a trip to memory.
// So the first threads of the launch prefetch them at once, a sector each.
__device__ inline void prefetch_weights(const T* weights, Index length) {
#if STAGED
  if (PASS != ONLY) return;  // Rows that are read twice would flood the cache.
#endif
  constexpr unsigned SECTOR = 32 / sizeof(T);
#pragma unroll 1
  for (Index n = Index(blockIdx.x) * THREADS + threadIdx.x; n * SECTOR < length; n += Index(gridDim.x) * THREADS)
    prefetch(weights + n * SECTOR);
}

SLICE_KERNEL layernorm(const T* x, const T* weight, const T* bias, T* y, Real eps, Shape shape, Cut cut,
                       void* workspace) {
  if (WEIGHT) prefetch_weights(weight, shape.length);
  if (BIAS) prefetch_weights(bias, shape.length);
  Layernorm op = {{{x}, y}, weight, bias, eps};
  for_each_slice(op, shape, cut, workspace);
}
