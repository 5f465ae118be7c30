// This is the skeleton of slices.cuh for threads that stay and take row after row, always the same
// columns. The next row is on its way into registers while they work on this one. With PREFETCH,
// the row after that is on its way into the L2 cache.
#pragma once
#include "slices.cuh"

__device__ inline Tile part_of_row(Shape shape, Cut cut, Index row) {
  return Tile(shape, row, blockIdx.x % CLUSTER * cut.span, cut.span);
}

template <class Op>
__device__ void for_each_row(Op& op, Shape shape, Cut cut) {
  __shared__ Exchange<PerSlice<typename Op::Stats>> exchange;
  exchange.open();
  const Index start = Index(blockIdx.x / CLUSTER) * TILES;
  const Index stride = Index(gridDim.x / CLUSTER) * TILES;
  const int row_in_block = TILES > 1 ? threadIdx.x / THREADS_PER_SLICE : 0;
  auto next = op.load(part_of_row(shape, cut, start + row_in_block));
  int turn = 0;
  for (Index first = start; first < shape.outer; first += stride) {
    const Tile tile = part_of_row(shape, cut, first + row_in_block);
    auto held = next;
    next = op.load(part_of_row(shape, cut, first + stride + row_in_block));
    if constexpr (PREFETCH) {
      const Tile later = part_of_row(shape, cut, first + 2 * stride + row_in_block);
      repeat<Op::INPUTS>([&](int i) { prefetch_row(op.inputs[i], later); });
    }
    op.rescale(tile, held, exchange.combine(op.reduce(tile, held), Elementwise<typename Op::Merge>{}, turn++));
  }
}
