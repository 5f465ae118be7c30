// Maxout with a launch as large as the work, and wide loads that are all in flight at once.
// With few pieces (PIECES is defined) a thread takes several outputs; with many, a team takes one.
#include "../common/reduce.cuh"

struct Candidate { Real value; int piece; };

// As in NumPy, a NaN beats every number.
__device__ inline bool beats(Real a, Real b) { return a > b || (a != a && b == b); }

#ifdef PIECES
// OUTPUTS divides `outputs`, and VECTOR divides OUTPUTS * PIECES.
extern "C" __global__ void __launch_bounds__(THREADS) maxout(const T* x, T* best, int* which, Index outputs) {
  const Index first = (Index(blockIdx.x) * THREADS + threadIdx.x) * OUTPUTS;
  if (first >= outputs) return;
  // A thread's vectors are adjacent, so they share cache lines: the L1 cache must keep them.
  const auto held = tabulate<OUTPUTS * PIECES / VECTOR>([&](int i) {
    return Vector<VECTOR>::load_cached(x + first * PIECES + i * VECTOR);
  });
  const auto winners = tabulate<OUTPUTS>([&](int o) {
    Candidate winner = {};
    repeat<PIECES>([&](int p) {
      const Real value = held[(o * PIECES + p) / VECTOR][(o * PIECES + p) % VECTOR];
      if (p == 0 || beats(value, winner.value)) winner = {value, p};
    });
    return winner;
  });
  Vector<OUTPUTS>::of([&](int o) { return winners[o].value; }).store(best + first);
  using Positions = typename Access<OUTPUTS * sizeof(int)>::Bits;
  const auto positions = tabulate<OUTPUTS>([&](int o) { return winners[o].piece; });
  store_whole(reinterpret_cast<Positions*>(which + first), bit_cast<Positions>(positions));
}
#else
// VECTOR divides `pieces`, and each of the TEAM threads gets at least one vector.
extern "C" __global__ void __launch_bounds__(THREADS) maxout(const T* x, T* best, int* which, Index outputs,
                                                             int pieces) {
  const Index output = (Index(blockIdx.x) * THREADS + threadIdx.x) / TEAM;
  const int member = threadIdx.x % TEAM;
  Candidate winner = {0, -1};
  if (output < outputs) {
#pragma unroll 4
    for (unsigned first = member * VECTOR; first < pieces; first += TEAM * VECTOR) {
      const auto vector = Vector<VECTOR>::load_cached(x + output * pieces + first);
      repeat<VECTOR>([&](int e) {
        if (winner.piece < 0 || beats(vector[e], winner.value)) winner = {vector[e], int(first + e)};
      });
    }
  }
  winner = block_reduce<0, THREADS, TEAM, 1>(winner, [](Candidate a, Candidate b) {
    return beats(a.value, b.value) || (!beats(b.value, a.value) && a.piece < b.piece) ? a : b;
  });
  if (output < outputs && member == 0) best[output] = narrow(winner.value), which[output] = winner.piece;
}
#endif
