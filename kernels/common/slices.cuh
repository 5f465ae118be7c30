// Load a slice, reduce it, rescale it: the skeleton of softmax and layernorm, forward and backward.
//
// An operation supplies
//   Stats, and Merge with its `identity()`   what is known of a part of a slice, and how parts join
//   load(tile)                               its inputs, into registers
//   reduce(tile, held)                       the Stats of the part that the team holds
//   rescale(tile, held, stats)               the output, given the Stats of the whole slice
//
// A slice that fits in the registers of a block, or of a CLUSTER of blocks, is read once.
// A longer one takes two launches: the first leaves each part's Stats in memory, and the second
// merges them and reads the slice again.
#pragma once
#include "cluster.cuh"

enum Pass { ONLY, FIRST, SECOND };

// How slices are cut: into `parts` of `span` steps, a block to each.
struct Cut { Index span; int parts; };

__device__ inline Index tile_number(unsigned group) {
  return Index(group) * TILES + threadIdx.x / (TEAM * LANES);
}

template <class Op>
__device__ void read_once(const Op& op, Shape shape, Cut cut) {
  __shared__ Exchange<PerSlice<typename Op::Stats>> exchange;
  exchange.open();
  const Tile tile(shape, tile_number(blockIdx.x / CLUSTER), blockIdx.x % CLUSTER * cut.span, cut.span);
  auto held = op.load(tile);
  op.rescale(tile, held, exchange.combine(op.reduce(tile, held), Elementwise<typename Op::Merge>{}));
}

template <class Op>
__device__ void read_twice(const Op& op, Shape shape, Cut cut, void* workspace) {
  using Stats = PerSlice<typename Op::Stats>;
  const Elementwise<typename Op::Merge> merge;
  // The second pass starts where the first ended, on what is still in the L2 cache.
  const unsigned block = PASS == FIRST ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const unsigned number = block / cut.parts, part = block % cut.parts;
  Stats* const of_part = static_cast<Stats*>(workspace) + Index(number) * cut.parts * LANES + Tile::lane();
  Stats stats = tabulate<SLICES>([](int) { return Op::Merge::identity(); });

  if constexpr (PASS == SECOND) {
    for (int p = Tile::member(); p < cut.parts; p += TEAM) stats = merge(stats, of_part[p * LANES]);
    stats = block_reduce<0, THREADS, TEAM, LANES>(stats, merge);
  }
  for (Index step = 0; step < cut.span; step += TEAM * ITEMS) {
    const Tile tile(shape, number, part * cut.span + step);
    auto held = op.load(tile);
    if constexpr (PASS == FIRST) {
      stats = merge(stats, op.reduce(tile, held));
      __syncthreads();  // the next turn reuses the reduction's shared memory
    } else {
      op.rescale(tile, held, stats);
    }
  }
  if (PASS == FIRST && Tile::member() == 0) of_part[part * LANES] = stats;
}

template <class Op>
__device__ void for_each_slice(const Op& op, Shape shape, Cut cut, void* workspace) {
  static_assert(sizeof(typename Op::Stats) == STATS * sizeof(Real), "the host sizes the workspace");
  if constexpr (PASS == ONLY) read_once(op, shape, cut);
  else read_twice(op, shape, cut, workspace);
}

// RESIDENT blocks should fit on a multiprocessor, so that some load while others reduce.
#define SLICE_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
