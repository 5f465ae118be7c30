// Partial sums of dweight and dbias for long rows: a thread takes a vector of columns and walks
// down every gridDim.y-th row.
#include "../common/vector.cuh"
#include "moments.cuh"

extern "C" __global__ void column_partials(const T* dy, const T* x, const Real* moments, Real* partials,
                                           Real eps, Index rows, Index length) {
  const Index column = (Index(blockIdx.x) * blockDim.x + threadIdx.x) * VECTOR;
  if (column >= length) return;
  Real dweight[VECTOR] = {}, dbias[VECTOR] = {};
#pragma unroll 4
  for (Index row = blockIdx.y; row < rows; row += gridDim.y) {
    const auto gradient = Vector<VECTOR>::load_cached(dy + row * length + column);
    const auto input = Vector<VECTOR>::load_cached(x + row * length + column);
    const Moments of_row = reinterpret_cast<const Moments*>(moments)[row];
    const Real scale = of_row.inverse_deviation(eps);
    repeat<VECTOR>([&](int e) {
      dweight[e] += gradient[e] * of_row.centred(input[e]) * scale;
      dbias[e] += gradient[e];
    });
  }
  Real* const mine = partials + blockIdx.y * 2 * length + column;
  repeat<VECTOR>([&](int e) { mine[e] = dweight[e], mine[length + e] = dbias[e]; });
}
