// Load a slice, reduce it, rescale it: the skeleton of softmax and layernorm, forward and backward.
//
// An operation is its Arrays, with
//   Stats, and Merge with its `identity()`   what is known of a part of a slice, and how parts join
//   load(tile)                               its inputs, into registers
//   reduce(tile, held)                       the Stats of the part that the team holds
//   rescale(tile, held, stats)               the output, given the Stats of the whole slice
//
// Where wide loads line up with the slices, these go straight into the registers of a block, or
// of a CLUSTER of blocks, or of blocks SPREAD over the chip. Other arrays are STAGED in shared
// memory on the way.
#pragma once
#include "cluster.cuh"

template <int N>
struct Arrays {
  static constexpr int INPUTS = N;
  const T* inputs[N];
  T* output;
};

#if STAGED
#include "staged.cuh"
#elif SPREAD
#include "spread.cuh"
#else
struct Cut { Index span; };  // steps in each block's part of a slice

template <class Op>
__device__ void for_each_slice(const Op& op, Shape shape, Cut cut, void*) {
  __shared__ Exchange<PerSlice<typename Op::Stats>> exchange;
  exchange.open();
  const Index number = Index(blockIdx.x / CLUSTER) * TILES + threadIdx.x / (TEAM * LANES);
  const Tile tile(shape, number, blockIdx.x % CLUSTER * cut.span, cut.span);
  auto held = op.load(tile);
  op.rescale(tile, held, exchange.combine(op.reduce(tile, held), Elementwise<typename Op::Merge>{}));
}
#endif

// RESIDENT blocks should fit on a multiprocessor, so that some load while others reduce.
#define SLICE_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
