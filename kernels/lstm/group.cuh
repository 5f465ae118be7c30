// Both persistent kernels divide their work in this way. A *group* of BLOCKS blocks holds the recurrent
// weights on chip for all steps, and each block owns UNITS hidden units. A group takes a *tile* of up
// to BATCH_TILE sequences through all their steps, and then the next tile that no other group has.
// The group is one block, or a cluster, or any blocks of a COOPERATIVE launch.
//
// gpukit/ops/planners/lstm.py chooses these sizes.
#pragma once
#include "cell.cuh"
#include "exchange.cuh"
#include "weights.cuh"

constexpr int BLOCK_QUADS = UNITS / 4;             // A block's units make this many quads.
constexpr int GROUP_QUADS = BLOCKS * BLOCK_QUADS;  // The whole of h makes this many.
constexpr int PREFETCH_STEPS = 5;                  // Inputs are brought into L2 this many steps early.

// A launch covers the times from `first` to `first + count`, from the last to the first if `reverse`.
// The arrays start at `first`. Those of states have count + 1 entries, in the order of time.
struct Steps {
  const int* lengths;
  int first, count, reverse, batch, hidden;
  int tile;  // A group takes this many sequences at once.

  __device__ int time(int step) const { return reverse ? count - 1 - step : step; }
  // Returns the distance, in an array of states, from one step to the next.
  __device__ int stride() const { return reverse ? -batch * hidden : batch * hidden; }
  // These return the entries of the states that the step at `time` reads and writes.
  __device__ int before(int time) const { return time + reverse; }
  __device__ int after(int time) const { return time + 1 - reverse; }
};

// This is a number that is loaded long before its use. It has a register to itself, because the
// compiler would otherwise pack two halves into one at once, and so wait for both loads.
struct Preloaded {
  typename Access<sizeof(Real)>::Bits bits;

  __device__ static Preloaded load(const T* from) {
    Preloaded number = {Vector<1>::load(from).bits};
    if constexpr (sizeof(T) == 2) hide(number.bits);
    return number;
  }
  __device__ operator Real() const { return Vector<1>{typename Vector<1>::Bits(bits)}[0]; }

  // This is a template so that it is not compiled for doubles, whose bits `forget` does not take.
  template <class Bits>
  __device__ static void hide(Bits& bits) { forget(bits); }
};

// Returns this block's number within its group.
__device__ inline int own_rank() { return blockIdx.x % BLOCKS; }

// Each thread does the pointwise work of one unit of one sequence.
struct Owner {
  int local_unit, local_sequence;  // These count within the block and within the tile.
  int unit, sequence;              // These count within the layer and within the batch.
  int sequences;                   // The tile has this many. The batch's last tile may be short.
  bool in_tile;                    // The thread's sequence is one of them.
  bool exists;                     // Its unit, too, is real and not padding.

  __device__ Owner(Steps steps, int first_sequence) {
    local_unit = threadIdx.x % UNITS;
    local_sequence = threadIdx.x / UNITS;
    unit = own_rank() * UNITS + local_unit;
    sequence = first_sequence + local_sequence;
    sequences = min(steps.tile, steps.batch - first_sequence);
    in_tile = local_sequence < sequences;
    exists = in_tile && unit < steps.hidden;
  }

  // These return the thread's offsets in an array of states and in one of gates.
  // One step has fewer than 2^31 gates, so an offset within a step needs only 32 bits.
  __device__ Index state(Steps steps, int entry) const {
    return Index(entry) * (steps.batch * steps.hidden) + (sequence * steps.hidden + unit);
  }
  __device__ Index gate(Steps steps, int time) const {
    return Index(time) * (4 * steps.batch * steps.hidden) + (4 * sequence * steps.hidden + unit);
  }
};

// Returns four adjacent weights of one of the block's units, with zeros past the matrix's edges.
__device__ inline Quad four_weights(const T* w_hh, int hidden, int local_unit, int gate, int column) {
  const int unit = own_rank() * UNITS + local_unit;
  if (local_unit >= UNITS || unit >= hidden || column >= hidden) return {};
  const T* const from = w_hh + Index(gate * hidden + unit) * hidden + column;
  if constexpr (ALIGNED) {
    constexpr int N = smaller(4, WIDE);
    const auto loaded = tabulate<4 / N>([&](int i) { return Vector<N>::load_cached(from + N * i); });
    return {tabulate<4>([&](int e) { return loaded[e / N][e % N]; })};
  }
  return {tabulate<4>([&](int e) { return column + e < hidden ? widen(from[e]) : 0; })};
}
