// This is for many long rows with a weight and a bias. Fetching those again for every row would double
// the traffic through the L2 cache, so a cluster takes several rows in turn, and each block keeps its
// columns of both in shared memory. With RAGGED, the host gives a cluster rows that all start alike.
#include "../common/persistent_rows.cuh"
#include "normalise.cuh"

// Each thread reads only what it wrote.
__device__ inline Vector<VECTOR>& kept(int array, int item) {
  extern __shared__ Vector<VECTOR> affine[];
  return affine[(array * ITEMS + item) * THREADS + threadIdx.x];
}

struct WithKeptWeights : Layernorm {
  Real edges[2];

  __device__ Real affine(int array, At at) const { return at.item == EDGE ? edges[array] : kept(array, at.item)[at.element]; }

  __device__ void rescale(const Tile& tile, const Row& row, PerSlice<Stats> stats) const {
    write(tile, row, stats[0], [&](At at) { return affine(0, at); }, [&](At at) { return affine(WEIGHT, at); });
  }
};

SLICE_KERNEL layernorm(const T* x, const T* weight, const T* bias, T* y, Real eps, Shape shape, Cut cut) {
  const T* const arrays[] = {weight, bias};
  const Tile tile = part_of_row(shape, cut, blockIdx.x / CLUSTER);
  WithKeptWeights op = {{{{x}, y}, weight, bias, eps}, {}};
  repeat<WEIGHT + BIAS>([&](int array) {
    const Held held = tile.map([&](At at) { return tile.along_row(arrays[WEIGHT ? array : 1], at); });
    op.edges[array] = held.edge;
    repeat<ITEMS>([&](int i) { kept(array, i) = held.items[i]; });
  });
  for_each_row(op, shape, cut);
}
