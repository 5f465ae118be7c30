// The discussion's design: a block per row, compiled for one LENGTH and one number of THREADS.
// It has two forms, and the host chooses between them by the size of a thread's share of the row.
//
// - With KEEPS, a thread holds its share in an array, and every loop over that is unrolled. The row
//   is read once. A share that outgrows the registers spills to local memory, which is DRAM again.
// - Without it, the loops stay rolled, and the row is read a second time to write the result.
#include "../common/reduce.cuh"
#include "moments.cuh"

constexpr COUNTER VECTORS = LENGTH / VECTOR;
constexpr int KEPT = KEEPS ? (VECTORS + THREADS - 1) / THREADS : 1;
using Elements = Array<Real, VECTOR>;

// A vector of over 16 bytes, or one at a poorly aligned address, moves in accesses of ACCESS elements.
__device__ inline Elements load(const T* from) {
  const auto parts = tabulate<VECTOR / ACCESS>([&](int part) { return Vector<ACCESS>::load(from + part * ACCESS); });
  return tabulate<VECTOR>([&](int e) { return parts[e / ACCESS][e % ACCESS]; });
}

__device__ inline void store(T* to, const Elements& elements) {
  repeat<VECTOR / ACCESS>([&](int part) {
    Vector<ACCESS>::of([&](int e) { return elements[part * ACCESS + e]; }).store(to + part * ACCESS);
  });
}

// Calls visit(slot, first) for each of this thread's vectors: its slot in the thread's array, and
// its first element in the row.
template <class Visit>
__device__ __forceinline__ void walk(Visit visit) {
  if constexpr (KEEPS) {
    repeat<KEPT>([&](int slot) {
      const COUNTER vector = threadIdx.x + slot * THREADS;
      if (vector < VECTORS) visit(slot, vector * VECTOR);
    });
  } else {
    for (COUNTER vector = threadIdx.x; vector < VECTORS; vector += THREADS) visit(0, vector * VECTOR);
  }
}

// Each warp leaves its sums in shared memory, and every thread adds those up. Each ROUND has its own.
template <int ROUND, int N>
__device__ Array<Real, N> block_sums(Array<Real, N> sums) {
  const Elementwise<Sum> add;
  __shared__ Array<Real, N> of_warp[THREADS / WARP];
  sums = warp_reduce<WARP>(sums, add);
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = sums;
  __syncthreads();
  sums = of_warp[0];
  for (int warp = 1; warp < THREADS / WARP; ++warp) sums = add(sums, of_warp[warp]);
  return sums;
}

// The original takes the variance as the mean square less the squared mean, which cancels in a row
// that lies far from zero. We read such a row again to get it right. No timed input has one.
__device__ inline Moments careful_moments(const T* x) {
  Moments moments = {Real(LENGTH), origin_of(x[0], x[LENGTH / 2]), 0, 0};
  Real sum = 0, squares = 0;
#pragma unroll 1
  for (COUNTER i = threadIdx.x; i < LENGTH; i += THREADS) sum += widen(x[i]) - moments.origin;
  moments.mean = block_sums<1, 1>({sum})[0] / moments.count;
#pragma unroll 1
  for (COUNTER i = threadIdx.x; i < LENGTH; i += THREADS) {
    const Real deviation = moments.centred(widen(x[i]));
    squares += deviation * deviation;
  }
  moments.squares = block_sums<2, 1>({squares})[0];
  return moments;
}

// The host names the kernel after its form, so that profiles and records show which one ran.
extern "C" __global__ void __launch_bounds__(THREADS) NAME(const T* x, const T* weight, const T* bias, T* y, Real eps) {
  x += Index(blockIdx.x) * LENGTH;
  y += Index(blockIdx.x) * LENGTH;

  Elements kept[KEPT];
  if (KEEPS) walk([&](int slot, COUNTER first) { kept[slot] = load(x + first); });
  const auto input = [&](int slot, COUNTER first) { return KEEPS ? kept[slot] : load(x + first); };

  Real sum = 0, squares = 0;
  walk([&](int slot, COUNTER first) {
    const Elements elements = input(slot, first);
    Real vector_sum = 0, vector_squares = 0;
    repeat<VECTOR>([&](int e) {
      vector_sum += elements[e];
      vector_squares += elements[e] * elements[e];
    });
    sum += vector_sum;
    squares += vector_squares;
  });
  const auto totals = block_sums<0, 2>({sum, squares});
  const Real mean = totals[0] * Real(1.0 / LENGTH);
  const Real squares_of_mean = totals[0] * mean;
  Moments moments = {Real(LENGTH), 0, mean, totals[1] - squares_of_mean};
  const bool accurate = 2 * squares_of_mean <= totals[1] && totals[1] <= -LOWEST;
  if (!accurate) moments = careful_moments(x);

  const Real scale = moments.inverse_deviation(eps);
  walk([&](int slot, COUNTER first) {
    Elements elements = input(slot, first);
    const Elements weights = WEIGHT ? load(weight + first) : Elements{};
    const Elements biases = BIAS ? load(bias + first) : Elements{};
    repeat<VECTOR>([&](int e) {
      elements[e] = moments.centred(elements[e]) * scale;
      if (WEIGHT) elements[e] *= weights[e];
      if (BIAS) elements[e] += biases[e];
    });
    store(y + first, elements);
  });
}
