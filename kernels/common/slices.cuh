// Load a slice, reduce it, rescale it: the skeleton of softmax and layernorm, forward and backward.
//
// An operation is a struct that derives from Arrays, and has these members:
//   Stats                        says what is known of a part of a slice, such as its sum.
//   Merge, with `identity()`     joins the Stats of two parts.
//   load(tile)                   reads the inputs into registers.
//   reduce(tile, held)           returns the Stats of the part that this block holds.
//   rescale(tile, held, stats)   writes the output, given the Stats of the whole slice.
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
#include "prefetch.cuh"

struct Cut {
  Index span;      // Each block's part of a slice has this many steps.
  Index distance;  // With PREFETCH, a block asks for the tile that is this many after its own.
};

template <class Op>
__device__ void for_each_slice(const Op& op, Shape shape, Cut cut, void*) {
  __shared__ Exchange<PerSlice<typename Op::Stats>> exchange;
  exchange.open();
  const Index number = Index(blockIdx.x / CLUSTER) * TILES + threadIdx.x / (THREADS_PER_SLICE * TILE_WIDTH);
  const Index first = blockIdx.x % CLUSTER * cut.span;
  const Tile tile(shape, number, first, cut.span);
  auto held = op.load(tile);
  if (PREFETCH) repeat<Op::INPUTS>([&](int i) { prefetch_tile(op.inputs[i], shape, number + cut.distance, first, cut.span); });
  op.rescale(tile, held, exchange.combine(op.reduce(tile, held), Elementwise<typename Op::Merge>{}));
}
#endif

// RESIDENT blocks should fit on a multiprocessor, so that some load while others reduce.
#define SLICE_KERNEL extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
