// What one output costs in both of the discussion's kernels. They differ only in who does it.
#pragma once
#include "../common/numbers.cuh"

// A plain `>` scan: the first piece wins a tie, and a NaN after the first piece is skipped.
__device__ inline void choose(const T* x, T* best, int* which, Index output, int pieces) {
  const T* candidates = x + output * pieces;
  T winner = candidates[0];
  int position = 0;
  for (int p = 1; p < pieces; ++p) {
    if (widen(candidates[p]) > widen(winner)) winner = candidates[p], position = p;
  }
  best[output] = winner, which[output] = position;
}

__device__ inline void route(const T* dy, const int* which, T* dx, Index output, int pieces) {
  const T gradient = dy[output];
  const int chosen = which[output];
  for (int p = 0; p < pieces; ++p) dx[output * pieces + p] = p == chosen ? gradient : T{};
}

__device__ inline Index thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline Index thread_count() { return gridDim.x * blockDim.x; }
