// What both persistent kernels share. A *team* of BLOCKS blocks holds the recurrent weights on chip for
// all steps, and each block owns UNITS hidden units. A team takes up to BATCH sequences through all
// their steps, and then the next that no other team has. The host's planner defines the capitals.
#pragma once
#include "cell.cuh"
#include "mail.cuh"
#include "weights.cuh"

constexpr int OWNED = UNITS / 4, WHOLE = BLOCKS * OWNED;  // quads of units in a block, and in a team
constexpr int AHEAD = 5;                                  // steps by which memory is brought into L2

// The steps from `first` to `first + count`, taken from the last to the first if `reverse`.
// Arrays start at `first`. Those of states have count + 1 entries, in the order of time.
struct Steps {
  const int* lengths;
  int first, count, reverse, batch, hidden;
  int take;  // sequences that a team has at once

  __device__ int time(int step) const { return reverse ? count - 1 - step : step; }
  __device__ int stride() const { return reverse ? -batch * hidden : batch * hidden; }  // of states, to the next step
  __device__ int before(int time) const { return time + reverse; }
  __device__ int after(int time) const { return time + 1 - reverse; }
};

// A number that is loaded long before its use. The compiler would pack two halves into a register
// at once, and so wait for them.
struct Early {
  typename Access<sizeof(Real)>::Bits bits;

  __device__ static Early load(const T* from) {
    Early early = {Vector<1>::load(from).bits};
    if constexpr (sizeof(T) == 2) hide(early.bits);
    return early;
  }
  __device__ operator Real() const { return Vector<1>{typename Vector<1>::Bits(bits)}[0]; }
  template <class Bits> __device__ static void hide(Bits& bits) { forget(bits); }
};

__device__ inline int own_rank() { return blockIdx.x % BLOCKS; }

// The unit and the sequence whose pointwise work falls to this thread.
struct Owner {
  int local_unit, local_sequence, unit, sequence;
  int sequences;  // that the team has now
  bool in_tile, exists;

  __device__ Owner(Steps steps, int first_sequence) {
    local_unit = threadIdx.x % UNITS, local_sequence = threadIdx.x / UNITS;
    unit = own_rank() * UNITS + local_unit, sequence = first_sequence + local_sequence;
    sequences = min(steps.take, steps.batch - first_sequence);
    in_tile = local_sequence < sequences, exists = in_tile && unit < steps.hidden;
  }
  // One step's gates number under 2^31.
  __device__ Index state(Steps s, int entry) const { return Index(entry) * (s.batch * s.hidden) + (sequence * s.hidden + unit); }
  __device__ Index gate(Steps s, int time) const { return Index(time) * (4 * s.batch * s.hidden) + (4 * sequence * s.hidden + unit); }
};

// Four adjacent weights of one of the block's units, with zeros past the matrix's edges.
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
