// This maxout has a launch as large as the work, and wide loads that are all in flight at once.
// With few pieces (PIECES is defined) a thread takes several outputs. With many, several threads share one.
// Loads are aligned whatever the shape: what they bring of a neighbour's pieces is left out.
#include "../common/reduce.cuh"

struct Candidate { Real value; int piece; };

// As in NumPy, a NaN beats every number.
__device__ inline bool beats(Real a, Real b) { return !(a <= b) && b == b; }

#ifdef PIECES
// VECTOR divides OUTPUTS * PIECES, and x starts MISALIGNMENT elements after a vector's boundary.
extern "C" __global__ void __launch_bounds__(THREADS) maxout(const T* x, T* best, int* which, Index outputs) {
  constexpr int VECTORS = OUTPUTS * PIECES / VECTOR + (MISALIGNMENT > 0);
  const Index first = (Index(blockIdx.x) * THREADS + threadIdx.x) * OUTPUTS;
  if (first >= outputs) return;
  const T* const from = x + first * PIECES - MISALIGNMENT;
  const T* const end = x + outputs * PIECES;
  // A thread's vectors are adjacent, so they share cache lines: the L1 cache must keep them.
  const auto held = from >= x && from + VECTORS * VECTOR <= end
                        ? tabulate<VECTORS>([&](int i) { return Vector<VECTOR>::load_cached(from + i * VECTOR); })
                        : tabulate<VECTORS>([&](int i) { return Vector<VECTOR>::load_between(from + i * VECTOR, x, end); });
  const auto winners = tabulate<OUTPUTS>([&](int o) {
    Candidate winner = {};
    repeat<PIECES>([&](int p) {
      const int at = MISALIGNMENT + o * PIECES + p;
      const Real value = held[at / VECTOR][at % VECTOR];
      if (p == 0 || beats(value, winner.value)) winner = {value, p};
    });
    return winner;
  });
  if (first + OUTPUTS > outputs) {
    return repeat<OUTPUTS>([&](int o) {
      if (first + o < outputs) {
        best[first + o] = narrow(winners[o].value);
        which[first + o] = winners[o].piece;
      }
    });
  }
  Vector<OUTPUTS>::of([&](int o) { return winners[o].value; }).store(best + first);
  using Positions = typename Access<OUTPUTS * sizeof(int)>::Bits;
  const auto positions = tabulate<OUTPUTS>([&](int o) { return winners[o].piece; });
  store_whole(reinterpret_cast<Positions*>(which + first), bit_cast<Positions>(positions));
}
#else
// Where outputs are too few to fill the GPU, their pieces are cut into gridDim.y parts of `span`.
// A second launch then finds the best of each output's parts, and looks its piece up in `of_part`.
extern "C" __global__ void __launch_bounds__(THREADS) maxout(const T* x, T* best, int* which, const int* of_part,
                                                             Index outputs, int pieces, int span) {
  const Index output = (Index(blockIdx.x) * THREADS + threadIdx.x) / THREADS_PER_OUTPUT;
  const int rank = threadIdx.x % THREADS_PER_OUTPUT;
  const int skipped = blockIdx.y * span;
  const int count = output < outputs ? min(span, pieces - skipped) : 0;
  const T* const mine = x + output * pieces + skipped;
  const T* const end = x + outputs * pieces;
  const int phase = phase_of(mine);
  const int last = ((phase + count - 1) & -WIDE) - phase;  // The last vector starts here.

  // To compare every half with the best so far takes about as long as to load it. So a thread
  // looks for its best vector, and only at the end for the piece in it.
  const Real nothing = __uint_as_float(0xff800000);  // This is -inf. If nothing beats it, the first piece wins.
  Candidate leader = {nothing, 0};
  auto leading = Vector<WIDE>::of([&](int) { return nothing; });
  for (int first = rank * WIDE - phase; first < count && count; first += ITEMS * THREADS_PER_OUTPUT * WIDE) {
    Vector<WIDE> held[ITEMS] = {};
    const auto load = [&](auto from) {
      repeat<ITEMS>([&](int i) {
        if (first + i * THREADS_PER_OUTPUT * WIDE < count) held[i] = from(mine + first + i * THREADS_PER_OUTPUT * WIDE);
      });
    };
    // Careful loads are slow, and the launch ends with its slowest thread. So only rounds at the array's ends use them.
    const bool inside = mine + first >= x && mine + min(first + (ITEMS - 1) * THREADS_PER_OUTPUT * WIDE, last) + WIDE <= end;
    if (inside) load([](const T* at) { return Vector<WIDE>::load_cached(at); });
    else load([&](const T* at) { return Vector<WIDE>::load_between(at, x, end); });
    repeat<ITEMS>([&](int i) {
      const int piece = first + i * THREADS_PER_OUTPUT * WIDE;
      if (piece >= count) return;
      if (piece < 0 || piece > count - WIDE)
        held[i] = Vector<WIDE>::of([&](int e) { return unsigned(piece + e) < unsigned(count) ? held[i][e] : nothing; });
      Real peak = held[i][0];
      repeat<WIDE - 1>([&](int e) { peak = max_or_nan(peak, held[i][e + 1]); });
      if (beats(peak, leader.value)) {
        leader = {peak, piece};
        leading = held[i];
      }
    });
  }
  Candidate winner = {leading[0], leader.piece};
  repeat<WIDE - 1>([&](int e) {
    if (beats(leading[e + 1], winner.value)) winner = {leading[e + 1], leader.piece + e + 1};
  });
  winner = block_reduce<0, THREADS, THREADS_PER_OUTPUT, 1>(winner, [](Candidate a, Candidate b) {
    return beats(a.value, b.value) || (!beats(b.value, a.value) && a.piece < b.piece) ? a : b;
  });
  if (output >= outputs || rank) return;
  const Index at = output * gridDim.y + blockIdx.y;
  best[at] = narrow(winner.value);
  which[at] = of_part ? of_part[output * pieces + winner.piece] : skipped + winner.piece;
}
#endif
