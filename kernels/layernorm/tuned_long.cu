// Many long rows with a weight and a bias. Fetching those again for every row would double the
// traffic through the L2 cache, so a cluster takes several rows in turn: each block keeps its
// columns of both in shared memory, and loads its part of the next row while it works on this one.
#include "normalise.cuh"

SLICE_KERNEL layernorm(const T* x, const T* weight, const T* bias, T* y, Real eps, Shape shape, Cut cut) {
  extern __shared__ Vector<VECTOR> affine[];  // each thread reads only what it wrote
  __shared__ Exchange<PerSlice<Moments>> exchange;
  exchange.open();
  const Layernorm op = {{{x}, y}, weight, bias, eps};
  const auto part_of = [&](Index row) { return Tile(shape, row, blockIdx.x % CLUSTER * cut.span, cut.span); };
  const auto slot = [](int array, int item) { return (array * ITEMS + item) * THREADS + threadIdx.x; };

  const Tile columns = part_of(0);
  const T* const arrays[] = {weight, bias};
  repeat<WEIGHT + BIAS>([&](int array) {
    const Held held = columns.load(arrays[WEIGHT ? array : 1]);
    repeat<ITEMS>([&](int i) { affine[slot(array, i)] = held.items[i]; });
  });

  const Index first = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER;
  Row next = op.load(part_of(first));
  int turn = 0;
  for (Index number = first; number < shape.outer; number += clusters) {
    const Tile tile = part_of(number);
    Row row = next;
    next = op.load(part_of(number + clusters));
    const auto stats = exchange.combine(op.reduce(tile, row), Elementwise<MergeMoments>{}, turn++);
    op.write(tile, row, stats[0], [&](At at) { return affine[slot(0, at.item)][at.element]; },
             [&](At at) { return affine[slot(WEIGHT, at.item)][at.element]; });
  }
}
