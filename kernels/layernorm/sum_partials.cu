// Adds up rows of partial sums, each holding dweight and then dbias, in a fixed order.
// A block takes LANES adjacent columns, and a TEAM of its threads shares the rows of each.
#include "../common/reduce.cuh"

extern "C" __global__ void sum_partials(const Real* partials, T* dweight, T* dbias, Index rows, Index length) {
  constexpr int TEAM = THREADS / LANES;
  const Index column = Index(blockIdx.x) * LANES + threadIdx.x % LANES;
  Real sum = 0;
  if (column < 2 * length) {
#pragma unroll 8
    for (Index row = threadIdx.x / LANES; row < rows; row += TEAM) sum += partials[row * 2 * length + column];
  }
  if constexpr (TEAM > 1) sum = block_reduce<0, THREADS, TEAM, LANES>(sum, Sum{});
  if (threadIdx.x >= LANES || column >= 2 * length) return;
  (column < length ? dweight[column] : dbias[column - length]) = narrow(sum);
}
