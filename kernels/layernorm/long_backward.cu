// For rows too long to keep dweight and dbias in registers beside them: dx comes from the shared
// skeleton, which notes each row's moments, and column_partials.cu reads x and dy again.
#include "gradient.cuh"

struct LongRowGradient : RowGradient {
  Moments* of_row;

  __device__ void rescale(const Tile& tile, const Inputs& in, PerSlice<Stats> stats) const {
    write(tile, in, stats[0], [](At, Real) {});
    if (tile.exists && tile.position < VECTOR) of_row[tile.number] = stats[0].moments;
  }
};

SLICE_KERNEL layernorm_backward(const T* dy, const T* x, const T* weight, T* dx, Real* moments, Real eps,
                                Shape shape, Cut cut, void* workspace) {
  const LongRowGradient op = {{dy, x, weight, dx, eps}, reinterpret_cast<Moments*>(moments)};
  for_each_slice(op, shape, cut, workspace);
}
