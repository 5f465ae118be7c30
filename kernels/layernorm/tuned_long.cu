// Many long rows with a weight and a bias. Fetching those again for every row would double the
// traffic through the L2 cache, so a cluster takes several rows in turn, and each block keeps its
// columns of both in shared memory.
#include "in_turn.cuh"
#include "normalise.cuh"

// Each thread reads only what it wrote.
__device__ inline Vector<VECTOR>& kept(int array, int item) {
  extern __shared__ Vector<VECTOR> affine[];
  return affine[(array * ITEMS + item) * THREADS + threadIdx.x];
}

struct WithKeptWeights : Layernorm {
  __device__ void rescale(const Tile& tile, const Row& row, PerSlice<Stats> stats) const {
    write(tile, row, stats[0], [](At at) { return kept(0, at.item)[at.element]; },
          [](At at) { return kept(WEIGHT, at.item)[at.element]; });
  }
};

SLICE_KERNEL layernorm(const T* x, const T* weight, const T* bias, T* y, Real eps, Shape shape, Cut cut) {
  const T* const arrays[] = {weight, bias};
  repeat<WEIGHT + BIAS>([&](int array) {
    const Held held = part_of_row(shape, cut, 0).load(arrays[WEIGHT ? array : 1]);
    repeat<ITEMS>([&](int i) { kept(array, i) = held.items[i]; });
  });
  WithKeptWeights op = {{{{x}, y}, weight, bias, eps}};
  for_each_row(op, shape, cut);
}
