// The discussion's design: a block per row, compiled for one LENGTH and one number of THREADS.
// It has two forms, and the host chooses between them by the size of a thread's share of the row.
//
// - layernorm_keeps_the_row holds that share in an array, and unrolls every loop over it. The row
//   is read once. A share that outgrows the registers spills to local memory, which is DRAM again.
// - layernorm_reads_again keeps nothing, and reads the row again to write the result.
//
// The host also defines T, the element type; COUNTER, which is unsigned unless a row is too long
// for that; VECTOR, the elements that a thread takes at a time; and whether there is a WEIGHT and a
// BIAS. Real is float, or double if T is. widen and narrow convert between T and Real.
#include "../common/numbers.cuh"

constexpr int WARP = 32;
constexpr Real LARGEST = -LOWEST;  // This is the largest finite number.
constexpr COUNTER VECTORS = LENGTH / VECTOR;

struct Vector { Real element[VECTOR]; };
struct Sums { Real values, squares; };
struct Moments { Real origin, mean, squares; };   // The squares are of x - origin - mean.
struct Statistics { Real origin, mean, scale; };  // An element becomes (x - origin - mean) * scale.

// One instruction moves ACCESS elements, as one of CUDA's types such as uint4, which is BITS.
// That is a whole vector, unless it is over 16 bytes or poorly aligned.
__device__ inline Vector load(const T* row, COUNTER index) {
  const T* from = row + index * VECTOR;
  Vector vector;
#pragma unroll
  for (int first = 0; first < VECTOR; first += ACCESS) {
    const BITS bits = *reinterpret_cast<const BITS*>(from + first);
    T elements[ACCESS];
    memcpy(elements, &bits, sizeof bits);
#pragma unroll
    for (int i = 0; i < ACCESS; ++i) vector.element[first + i] = widen(elements[i]);
  }
  return vector;
}

__device__ inline void store(T* row, COUNTER index, const Vector& vector) {
  T* to = row + index * VECTOR;
#pragma unroll
  for (int first = 0; first < VECTOR; first += ACCESS) {
    T elements[ACCESS];
#pragma unroll
    for (int i = 0; i < ACCESS; ++i) elements[i] = narrow(vector.element[first + i]);
    BITS bits;
    memcpy(&bits, elements, sizeof bits);
    store_whole(reinterpret_cast<BITS*>(to + first), bits);  // One store, never split.
  }
}

__device__ inline void accumulate(Sums& sums, const Vector& vector) {
  Real values = 0, squares = 0;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    values += vector.element[i];
    squares += vector.element[i] * vector.element[i];
  }
  sums.values += values;
  sums.squares += squares;
}

// Replaces each of a thread's N sums by the block's. A warp adds up its threads' by shuffles, and
// every thread adds up the warps'. Each ROUND has its own shared memory, so one barrier is enough.
template <int ROUND, int N>
__device__ void block_sums(Real (&sums)[N]) {
  __shared__ Real of_warp[THREADS / WARP][N];
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2)
    for (int i = 0; i < N; ++i) sums[i] += __shfl_xor_sync(0xffffffff, sums[i], distance);
  if (threadIdx.x % WARP == 0)
    for (int i = 0; i < N; ++i) of_warp[threadIdx.x / WARP][i] = sums[i];
  __syncthreads();
  for (int i = 0; i < N; ++i) sums[i] = of_warp[0][i];
  for (int warp = 1; warp < THREADS / WARP; ++warp)
    for (int i = 0; i < N; ++i) sums[i] += of_warp[warp][i];
}

// This is slow, and right for any row. It measures the elements from one of them, in two passes.
__device__ inline Moments careful_moments(const T* x) {
  const Real one = widen(x[0]), other = widen(x[LENGTH / 2]);
  const Real origin = fabs(one) < fabs(other) ? one : other;  // An outlier would be a poor origin.
  Real sum[1] = {0}, squares[1] = {0};
#pragma unroll 1
  for (COUNTER i = threadIdx.x; i < LENGTH; i += THREADS) sum[0] += widen(x[i]) - origin;
  block_sums<1>(sum);
  const Real mean = sum[0] / LENGTH;
#pragma unroll 1
  for (COUNTER i = threadIdx.x; i < LENGTH; i += THREADS) {
    const Real deviation = widen(x[i]) - origin - mean;
    squares[0] += deviation * deviation;
  }
  block_sums<2>(squares);
  return {origin, mean, squares[0]};
}

// The original takes the variance as the mean square less the squared mean, which cancels in a row
// that lies far from zero. We read such a row again to get it right. No timed input has one.
__device__ inline Statistics block_statistics(Sums sums, const T* x, Real eps) {
  Real totals[2] = {sums.values, sums.squares};
  block_sums<0>(totals);
  const Real mean = totals[0] * Real(1.0 / LENGTH);
  const Real squares_of_mean = totals[0] * mean;
  Moments moments = {0, mean, totals[1] - squares_of_mean};
  const bool accurate = 2 * squares_of_mean <= totals[1] && totals[1] <= LARGEST;
  if (!accurate) moments = careful_moments(x);

  // Squares that overflowed would give a row of plausible zeros. The last term makes it NaN.
  const Real variance = moments.squares * inverse(Real(LENGTH)) + eps;
  return {moments.origin, moments.mean, inverse_root(variance) + (variance - variance)};
}

__device__ inline Vector normalise(Vector vector, Statistics row, const T* weight, const T* bias,
                                   COUNTER index) {
  const Vector weights = WEIGHT ? load(weight, index) : Vector{};
  const Vector biases = BIAS ? load(bias, index) : Vector{};
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    vector.element[i] = (vector.element[i] - row.origin - row.mean) * row.scale;
    if (WEIGHT) vector.element[i] *= weights.element[i];
    if (BIAS) vector.element[i] += biases.element[i];
  }
  return vector;
}

#if KEEPS
// The first form reads the row once.
extern "C" __global__ void __launch_bounds__(THREADS)
layernorm_keeps_the_row(const T* x, const T* weight, const T* bias, T* y, Real eps) {
  x += size_t(blockIdx.x) * LENGTH;
  y += size_t(blockIdx.x) * LENGTH;

  constexpr int SHARE = (VECTORS + THREADS - 1) / THREADS;
  Vector kept[SHARE];  // This is in registers, as far as they go.
#pragma unroll
  for (int i = 0; i < SHARE; ++i) {
    const COUNTER index = threadIdx.x + i * THREADS;
    if (index < VECTORS) kept[i] = load(x, index);
  }

  Sums sums = {0, 0};
#pragma unroll
  for (int i = 0; i < SHARE; ++i)
    if (threadIdx.x + i * THREADS < VECTORS) accumulate(sums, kept[i]);
  const Statistics row = block_statistics(sums, x, eps);

#pragma unroll
  for (int i = 0; i < SHARE; ++i) {
    const COUNTER index = threadIdx.x + i * THREADS;
    if (index < VECTORS) store(y, index, normalise(kept[i], row, weight, bias, index));
  }
}
#else
// The second form reads it twice.
extern "C" __global__ void __launch_bounds__(THREADS)
layernorm_reads_again(const T* x, const T* weight, const T* bias, T* y, Real eps) {
  x += size_t(blockIdx.x) * LENGTH;
  y += size_t(blockIdx.x) * LENGTH;

  Sums sums = {0, 0};
  for (COUNTER index = threadIdx.x; index < VECTORS; index += THREADS)
    accumulate(sums, load(x, index));
  const Statistics row = block_statistics(sums, x, eps);

#pragma unroll(WEIGHT || BIAS ? 1 : 4)  // The compiler's own choice would flip with small edits.
  for (COUNTER index = threadIdx.x; index < VECTORS; index += THREADS)
    store(y, index, normalise(load(x, index), row, weight, bias, index));
}
#endif
