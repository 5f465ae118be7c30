// What both persistent kernels share: a piece of the recurrent weights that stays on chip for all
// steps, and the exchange of each step's results between the blocks of a cluster.
//
// A cluster of CLUSTER blocks takes BATCH sequences, and each block owns UNITS hidden units.
// The host's planner defines these and the shape of the product, and sizes the shared memory.
#pragma once
#include "../common/reduce.cuh"
#include "cell.cuh"

struct alignas(16) Quad : Array<Real, 4> {};

// The steps from `first` to `first + count`, taken from the last to the first if `reverse`.
// Arrays start at `first`. Those of states have count + 1 entries, in the order of time.
struct Steps {
  const int* lengths;
  int first, count, reverse, batch, hidden;

  __device__ int time(int step) const { return reverse ? count - 1 - step : step; }
  __device__ int before(int time) const { return time + reverse; }
  __device__ int after(int time) const { return time + 1 - reverse; }
};

// The unit and the sequence whose pointwise work falls to this thread.
struct Owner {
  int rank, local_unit, local_sequence, unit, sequence;
  bool in_tile, exists;

  __device__ Owner(Steps steps) {
    rank = blockIdx.x % CLUSTER, local_unit = threadIdx.x % UNITS, local_sequence = threadIdx.x / UNITS;
    unit = rank * UNITS + local_unit, sequence = blockIdx.x / CLUSTER * BATCH + local_sequence;
    in_tile = local_sequence < BATCH, exists = in_tile && unit < steps.hidden && sequence < steps.batch;
  }
  __device__ Index state(Steps s, int entry) const { return (Index(entry) * s.batch + sequence) * s.hidden + unit; }
  __device__ Index gate(Steps s, int time, int k) const {
    return ((Index(time) * s.batch + sequence) * 4 + k) * s.hidden + unit;
  }
};

// A matrix of GROUPS groups of four rows, times BATCH vectors. SPLIT neighbouring threads share a
// group, and each has QUADS runs of four columns: HELD of them in registers, the rest in shared
// memory. One load from a vector then feeds 16 multiply-adds.
constexpr int DEPTH = QUADS * SPLIT;  // quads in a vector, padded with zeros

struct Weights {
  Quad held[HELD][4];
  Quad* spilled;

  __device__ static int group() { return threadIdx.x / SPLIT; }
  __device__ static int member() { return threadIdx.x % SPLIT; }
  __device__ Quad& in_shared(int quad, int row) const { return spilled[((quad - HELD) * 4 + row) * THREADS + threadIdx.x]; }

  template <class F>
  __device__ Weights(Quad* shared, F element) : spilled(shared) {
    repeat<QUADS>([&](int q) {
      repeat<4>([&](int row) {
        const Quad quad = {tabulate<4>([&](int e) { return element(group(), row, 4 * (q * SPLIT + member()) + e); })};
        if (q < HELD) held[q][row] = quad;
        else in_shared(q, row) = quad;
      });
    });
  }

  // Calls deliver(vector, group, four sums), once for each.
  template <class F>
  __device__ void times(const Quad (&vectors)[BATCH][DEPTH], F deliver) const {
    Array<Gates, BATCH> sums = {};
    repeat<QUADS>([&](int q) {
      const auto rows = tabulate<4>([&](int row) { return q < HELD ? held[q][row] : in_shared(q, row); });
      repeat<BATCH>([&](int b) {
        const Quad x = vectors[b][q * SPLIT + member()];
        repeat<4>([&](int e) { repeat<4>([&](int row) { sums[b][row] += rows[row][e] * x[e]; }); });
      });
    });
    add_up<SPLIT / 2>(sums, 0, deliver);
  }

  // Partners swap halves, each going on with half of the vectors: far fewer shuffles than
  // adding up every vector in every thread.
  template <int DISTANCE, int N, class F>
  __device__ static void add_up(Array<Gates, N> sums, int first, F deliver) {
    const Elementwise<Sum> add;
    if constexpr (DISTANCE > 0 && N > 1) {
      const bool upper = member() & DISTANCE;
      const auto kept = tabulate<N / 2>([&](int b) {
        const auto half = [&](bool high) { return tabulate<4>([&](int k) { return high ? sums[N / 2 + b][k] : sums[b][k]; }); };
        return add(half(upper), from_partner(half(!upper), DISTANCE));
      });
      add_up<DISTANCE / 2>(kept, first + upper * (N / 2), deliver);
    } else {
      constexpr int REST = DISTANCE ? 2 * DISTANCE : 1;
      repeat<N>([&](int b) {
        const Quad total = {warp_reduce<REST>(sums[b], add)};
        if (member() % REST == 0 && group() < GROUPS) deliver(first + b, group(), total);
      });
    }
  }
};

// Each turn, every block receives ARRIVING quads. Turns alternate between two inboxes.
struct Mail {
  static constexpr int ARRIVING = CLUSTER * BATCH * UNITS / 4;
#if CLUSTER > 1
  ByteCounter counter[2];

  // What the block has written to its own shared memory is in place before any other block's.
  __device__ void open() {
    if (threadIdx.x == 0) open_counter(&counter[0]), open_counter(&counter[1]);
    __syncthreads();
    cluster_arrive(), cluster_wait();
  }
  __device__ void post(int turn, int rank, Quad* slot, const Quad& quad) {
    constexpr int WORDS = sizeof(Quad) / 16;
    const auto words = bit_cast<Array<uint4, WORDS>>(quad);
    repeat<WORDS>([&](int i) { send(reinterpret_cast<uint4*>(slot) + i, words[i], &counter[turn % 2], rank); });
  }
  __device__ void await(int turn) {
    if (threadIdx.x == 0) expect_bytes(&counter[turn % 2], ARRIVING * sizeof(Quad));
    await_bytes(&counter[turn % 2], turn / 2);
  }
#else
  __device__ void open() { __syncthreads(); }
  __device__ void post(int, int, Quad* slot, const Quad& quad) { *slot = quad; }
  __device__ void await(int) { __syncthreads(); }
#endif
};
