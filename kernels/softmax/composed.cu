// These are the steps of a composed softmax, with each pass over memory written for speed: loads are
// coalesced along any axis, and indices are cheap. Forward is maximum, subtract and exponentiate,
// sum, divide. The array is (outer, length, inner).
//
// The host defines T, the element type, and STEP, the step's formula. Real is the type of the
// arithmetic: T itself, or float for halves, which widen and narrow convert. Index has 64 bits.
#include "../common/numbers.cuh"

constexpr int THREADS = 256, UNROLL = 4;

// These are the hardware's quick approximations.
struct Math {
  __device__ static Real exp_of(Real x) { return exponential(x); }
  __device__ static Real log_of(Real x) { return logarithm(x); }
  __device__ static Real quotient(Real a, Real b) { return a * inverse(b); }
};
#include "steps.cuh"

#ifndef COUNTER
// Reduces (outer, length, inner) to (outer, parts, inner). A block's x counts adjacent columns,
// its y counts the threads that share a slice, and its z counts values of outer.
// STEP::combine is fmax or +. STEP::of gives the element itself, except in log-softmax.
extern "C" __global__ void reduce(const T* x, Real* totals, Index outer, Index length, Index inner,
                                  unsigned parts) {
  __shared__ Real partial[THREADS];
  const unsigned across = (inner + blockDim.x - 1) / blockDim.x;
  const Index column = Index(blockIdx.x % across) * blockDim.x + threadIdx.x;
  const Index part = blockIdx.x / across % parts;
  const Index slab = Index(blockIdx.x / across / parts) * blockDim.z + threadIdx.z;
  const bool exists = slab < outer && column < inner;

  Real total = STEP::identity;
  const Index stride = Index(parts) * blockDim.y;
  if (exists) {
#pragma unroll 1
    for (Index first = part * blockDim.y + threadIdx.y; first < length; first += UNROLL * stride) {
      Real loaded[UNROLL];  // All these loads are in flight before the first is used.
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) {
        const Index row = first + u * stride;
        loaded[u] = row < length ? STEP::of(widen(x[(slab * length + row) * inner + column]))
                                 : STEP::identity;
      }
#pragma unroll
      for (int u = 0; u < UNROLL; ++u) total = STEP::combine(total, loaded[u]);
    }
  }

  const int me = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  for (unsigned half = blockDim.y / 2; half > 0; half /= 2) {
    if (threadIdx.y >= half && threadIdx.y < 2 * half) partial[me] = total;
    __syncthreads();
    if (threadIdx.y < half) total = STEP::combine(total, partial[me + half * blockDim.x]);
  }
  if (exists && threadIdx.y == 0) totals[(slab * parts + part) * inner + column] = total;
}
#else
// STEP::of is exp(a - total) or a / total; only backward has a `b`.
// `b` and `totals` may be null. COUNTER is 32 bits wide where that is enough: division is slow.
extern "C" __global__ void broadcast(const T* a, const T* b, const Real* totals, T* out, COUNTER size,
                                     COUNTER slab, COUNTER inner) {
  const COUNTER first = COUNTER(blockIdx.x) * UNROLL * THREADS + threadIdx.x;
  Real left[UNROLL] = {}, right[UNROLL] = {}, total[UNROLL] = {};
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    const COUNTER i = first + u * THREADS;
    if (i >= size) continue;
    left[u] = widen(a[i]);
    if (b) right[u] = widen(b[i]);
    if (totals) total[u] = totals[i / slab * inner + i % inner];
  }
#pragma unroll
  for (int u = 0; u < UNROLL; ++u) {
    const COUNTER i = first + u * THREADS;
    if (i < size) out[i] = narrow(STEP::of(left[u], right[u], total[u]));
  }
}
#endif
