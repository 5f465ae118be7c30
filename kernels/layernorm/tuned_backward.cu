// One read of x and dy gives all three gradients. A block stays resident and takes row after row,
// or its part of them, and adds up its columns of dweight and dbias in registers.
// Each group of blocks leaves a row of partial sums for sum_partials.cu. There are no atomics, so
// the bits are the same on every run.
#include "gradient.cuh"
#if !STAGED
#include "../common/persistent_rows.cuh"
#endif

struct AllGradients : RowGradient {
  Real dweight[ITEMS][VECTOR], dbias[ITEMS][VECTOR];

  __device__ void rescale(const Tile& tile, const Inputs& in, PerSlice<Stats> stats) {
    write(tile, in, stats[0], [&](At at, Real normalised) {
      dweight[at.item][at.element] += in.dy[at] * normalised;
      dbias[at.item][at.element] += in.dy[at];
    });
  }
};

// Without `partials` there is only one group, and its sums are the results.
SLICE_KERNEL layernorm_backward(const T* dy, const T* x, const T* weight, T* dx, Real* partials, T* dweight, T* dbias,
                                Real eps, Shape shape, Cut cut, void* workspace) {
  AllGradients op = {{{{dy, x}, dx}, weight, eps, {}}, {}, {}};
#if STAGED
  for_each_slice(op, shape, cut, workspace);
  if constexpr (PASS == FIRST || PASS == MERGE) return;
  const Share share(cut);
  const Window window(shape, cut, 0, share.part);
  const Index group = share.group;
  const Index skipped = window.skipped;
  const Index steps = window.steps;
#else
  if (op.KEEPS_WEIGHT) op.kept_weight = part_of_row(shape, cut, 0).load(weight);
  for_each_row(op, shape, cut);
  const Index group = blockIdx.x / CLUSTER;
  const Index skipped = blockIdx.x % CLUSTER * cut.span;
  const Index steps = part_of_row(shape, cut, 0).steps;
#endif

  // The tiles of a warp add up by shuffles, and the rest through shared memory, which is free by now.
  constexpr int SHARING = THREADS_PER_SLICE < WARP ? WARP / THREADS_PER_SLICE : 1;
  constexpr int COPIES = TILES / SHARING;
  constexpr int COLUMNS_HELD = THREADS_PER_SLICE * ITEMS * VECTOR;
  extern __shared__ uint4 buffers[];
  Real* const sums = reinterpret_cast<Real*>(buffers);
  const auto finish = [&](Real (&mine)[ITEMS][VECTOR], int row, T* result) {
    __syncthreads();
    repeat<ITEMS>([&](int i) {
      repeat<VECTOR>([&](int e) {
        const Real sum = warp_reduce<SHARING, THREADS_PER_SLICE>(mine[i][e], Sum{});
        const int tile = threadIdx.x / THREADS_PER_SLICE;
        const int column = (i * THREADS_PER_SLICE + Tile::rank()) * VECTOR + e;
        if (tile % SHARING == 0) sums[tile / SHARING * COLUMNS_HELD + column] = sum;
      });
    });
    __syncthreads();
    for (int column = threadIdx.x; column < steps * VECTOR; column += THREADS) {
      Real sum = 0;
      repeat<COPIES>([&](int copy) { sum += sums[copy * COLUMNS_HELD + column]; });
      const Index at = skipped * VECTOR + column;
      if (partials) partials[(2 * group + row) * shape.length + at] = sum;
      else result[at] = narrow(sum);
    }
  };
  finish(op.dweight, 0, dweight);
  finish(op.dbias, 1, dbias);
}
