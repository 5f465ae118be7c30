// This is the skeleton of slices.cuh for arrays that go through shared memory, as window.cuh explains.
//
// A block takes one part of the slices in one window. With several STAGES it stays for window
// after window, and the next are on their way while it works on this one.
//
// Parts meet in a cluster if there are few. Otherwise it takes three launches: the FIRST leaves
// each part's Stats in memory, MERGE joins them, and the SECOND reads the slices again.
#pragma once
#include "cluster.cuh"
#include "window.cuh"

enum Pass { ONLY, FIRST, MERGE, SECOND };

// A block takes the windows `group`, `group + groups` and so on, and of each it takes one `part`.
struct Share {
  unsigned groups, group, part;

  __device__ Share(Cut cut) : groups(gridDim.x / cut.parts) {
    // The second pass starts where the first ended, on what is still in the L2 cache.
    const unsigned block = PASS == SECOND ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    if (PASS == ONLY) {
      groups = gridDim.x / CLUSTER;
      group = block / CLUSTER;
      part = block % CLUSTER;
    } else {
      group = block % groups;
      part = block / groups;
    }
  }
};

__device__ inline T* buffer(Cut cut, int number) {
  extern __shared__ uint4 buffers[];
  return reinterpret_cast<T*>(buffers) + number * cut.buffer_size;
}

template <class Op>
__device__ void merge_parts(Shape shape, Cut cut, PerSlice<typename Op::Stats>* of_part) {
  const Elementwise<typename Op::Merge> merge;
  const Index slices = shape.outer * shape.inner / SLICES;
  const Index slice = Index(blockIdx.x) * PER_TURN + Window::slice(0);
  auto stats = tabulate<SLICES>([](int) { return Op::Merge::identity(); });
  if (slice < slices) {
#pragma unroll 4
    for (int part = Tile::rank(); part < cut.parts; part += THREADS_PER_SLICE) stats = merge(stats, of_part[part * slices + slice]);
  }
  stats = block_reduce<0, THREADS, THREADS_PER_SLICE, TILE_WIDTH>(stats, merge);
  if (slice < slices && Tile::rank() == 0) of_part[slice] = stats;
}

template <class Op>
__device__ void for_each_slice(Op& op, Shape shape, Cut cut, void* workspace) {
  using Stats = PerSlice<typename Op::Stats>;
  static_assert(sizeof(typename Op::Stats) == STATS * sizeof(Real), "the host sizes the workspace");
  Stats* const of_part = static_cast<Stats*>(workspace);
  if constexpr (PASS == MERGE || PASS == SECOND) await_earlier_launch();
  if constexpr (PASS == MERGE) return merge_parts<Op>(shape, cut, of_part);

  __shared__ Exchange<Stats> exchange;
  exchange.open();
  const Share share(cut);
  const Arrays<Op::INPUTS> arrays = op;
  const auto fetch = [&](int nth) {
    const Index number = share.group + Index(nth) * share.groups;
    if (number < cut.windows) {
      const Window window(shape, cut, number, share.part);
      repeat<Op::INPUTS>([&](int i) { window.fetch(arrays.inputs[i], buffer(cut, nth % STAGES * Op::INPUTS + i)); });
    }
    commit_copies();
  };

  repeat<STAGES - 1>(fetch);
  int exchanged = 0;
  for (int nth = 0; share.group + Index(nth) * share.groups < cut.windows; ++nth) {
    const Window window(shape, cut, share.group + nth * share.groups, share.part);
    fetch(nth + STAGES - 1);  // This fills the last window's buffers, which all threads are done with.
    const auto slice_in = [&](int turn) { return window.first + (Window::slice(turn) < window.slices ? Window::slice(turn) : 0); };
    Stats whole = {};
    if constexpr (PASS == SECOND) whole = of_part[slice_in(0)];  // This is on its way while the window is.
    await_copies<STAGES - 1>();
    __syncthreads();

    T* const results = buffer(cut, STAGES * Op::INPUTS);
    repeat<Op::INPUTS>([&](int i) { op.inputs[i] = window.within(buffer(cut, nth % STAGES * Op::INPUTS + i), arrays.inputs[i]); });
    op.output = window.within(results, arrays.output);
#pragma unroll 1
    for (int turn = 0; turn < cut.turns; ++turn) {
      if (turn && THREADS_PER_SLICE * TILE_WIDTH > WARP) __syncthreads();  // The reductions reuse their shared memory.
      const Tile tile = window.tile(turn);
      auto held = op.load(tile);
      if constexpr (PASS == FIRST) {
        const Stats stats = op.reduce(tile, held);
        if (tile.exists && Tile::rank() == 0) of_part[share.part * (shape.outer * shape.inner / SLICES) + slice_in(turn)] = stats;
      } else if constexpr (PASS == SECOND) {
        if (turn) whole = of_part[slice_in(turn)];
        op.rescale(tile, held, whole);
      } else {
        op.rescale(tile, held, exchange.combine(op.reduce(tile, held), Elementwise<typename Op::Merge>{}, exchanged++));
      }
    }
    __syncthreads();
    if constexpr (PASS != FIRST) window.flush(results, arrays.output);
    if (STAGES == 1) break;  // Knowing that there is one round, the compiler frees the loop's registers.
  }
}
