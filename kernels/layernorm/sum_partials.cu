// Adds up rows of partial sums, each holding dweight and then dbias, in a fixed order.
// A block takes TILE_WIDTH adjacent columns, and THREADS_PER_SLICE threads share the rows of each.
#include "../common/reduce.cuh"

extern "C" __global__ void sum_partials(const Real* partials, T* dweight, T* dbias, Index rows, Index length) {
  constexpr int THREADS_PER_SLICE = THREADS / TILE_WIDTH;
  const Index column = Index(blockIdx.x) * TILE_WIDTH + threadIdx.x % TILE_WIDTH;
  await_earlier_launch();
  Real sum = 0;
  if (column < 2 * length) {
#pragma unroll 8
    for (Index row = threadIdx.x / TILE_WIDTH; row < rows; row += THREADS_PER_SLICE)
      sum += partials[row * 2 * length + column];
  }
  if constexpr (THREADS_PER_SLICE > 1) sum = block_reduce<0, THREADS, THREADS_PER_SLICE, TILE_WIDTH>(sum, Sum{});
  if (threadIdx.x >= TILE_WIDTH || column >= 2 * length) return;
  (column < length ? dweight[column] : dbias[column - length]) = narrow(sum);
}
