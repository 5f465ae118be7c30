// This is the skeleton of slices.cuh for slices that outgrow a cluster, but not the chip's registers.
//
// A *group* of blocks, anywhere on the chip, takes tile after tile. Each block holds a part, leaves
// its Stats in global memory, and counts itself in. When all have, each joins them in one order.
// The launch is cooperative, so the blocks that are waited for are sure to be running.
#pragma once
#include "tile.cuh"

struct Cut {
  int span;   // A part has this many steps.
  int parts;  // A group has this many blocks.
  int tiles;
};

// Each group's count has a cache line to itself. The counts start as zeros.
constexpr int LINE = 128 / sizeof(uint4);

// Counts this block in, and waits until the count has reached `everyone`.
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
  const int groups = gridDim.x / cut.parts;
  const int group = blockIdx.x / cut.parts;
  const int part = blockIdx.x % cut.parts;
  uint4* const counts = static_cast<uint4*>(workspace);
#pragma unroll 1
  for (int turn = 0; group + turn * groups < cut.tiles; ++turn) {
    const Tile tile(shape, group + turn * groups, Index(part) * cut.span, cut.span);
    auto held = op.load(tile);
    const Stats mine = op.reduce(tile, held);
    // Turns alternate between two places, since a block can be one turn ahead of the slowest.
    Stats* const of_part = (Stats*)(counts + groups * LINE) + (2 * group + turn % 2) * cut.parts * TILE_WIDTH + Tile::lane();
    if (Tile::rank() == 0) of_part[part * TILE_WIDTH] = mine;
    meet(counts + group * LINE, (turn + 1) * cut.parts);
    auto whole = tabulate<SLICES>([](int) { return Op::Merge::identity(); });
#pragma unroll 1
    for (int other = Tile::rank(); other < cut.parts; other += THREADS_PER_SLICE) whole = merge(whole, of_part[other * TILE_WIDTH]);
    op.rescale(tile, held, block_reduce<2, THREADS, THREADS_PER_SLICE, TILE_WIDTH>(whole, merge));
  }
}
