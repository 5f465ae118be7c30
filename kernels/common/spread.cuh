// The skeleton of slices.cuh for slices that outgrow a cluster, but not the chip's registers.
//
// A *group* of blocks, anywhere on the chip, takes tile after tile. Each block holds a part, leaves
// its Stats in global memory, and counts itself in. When all have, each joins them in one order.
// The launch is cooperative, so the blocks that are waited for are sure to be running.
#pragma once
#include "tile.cuh"

struct Cut {
  int span, parts;  // steps in a part, and blocks in a group
  int tiles;
};

constexpr int LINE = 128 / sizeof(uint4);  // between two groups' counts, which start as zeros

__device__ inline void meet(uint4* count, unsigned everyone) {
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    atomicAdd(&count->x, 1u);
    for (unsigned seen; (seen = *(volatile unsigned*)&count->x) < everyone;) idle_while(count, {seen});
    __threadfence();
  }
  __syncthreads();
}

template <class Op>
__device__ void for_each_slice(const Op& op, Shape shape, Cut cut, void* workspace) {
  using Stats = PerSlice<typename Op::Stats>;
  const Elementwise<typename Op::Merge> merge;
  const int groups = gridDim.x / cut.parts, group = blockIdx.x / cut.parts, part = blockIdx.x % cut.parts;
  uint4* const counts = static_cast<uint4*>(workspace);
#pragma unroll 1
  for (int turn = 0; group + turn * groups < cut.tiles; ++turn) {
    const Tile tile(shape, group + turn * groups, Index(part) * cut.span, cut.span);
    auto held = op.load(tile);
    const Stats mine = op.reduce(tile, held);
    // Turns alternate between two places, since a block can be one turn ahead of the slowest.
    Stats* const of_part = (Stats*)(counts + groups * LINE) + (2 * group + turn % 2) * cut.parts * LANES + Tile::lane();
    if (Tile::member() == 0) of_part[part * LANES] = mine;
    meet(counts + group * LINE, (turn + 1) * cut.parts);
    auto whole = tabulate<SLICES>([](int) { return Op::Merge::identity(); });
#pragma unroll 1
    for (int other = Tile::member(); other < cut.parts; other += TEAM) whole = merge(whole, of_part[other * LANES]);
    op.rescale(tile, held, block_reduce<2, THREADS, TEAM, LANES>(whole, merge));
  }
}
