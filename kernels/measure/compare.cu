// These kernels hold a large result against the expected array without moving either to the host.
// They follow gpukit/measure/check/comparing.py, which does the same in NumPy for small arrays.
//
// Both arrays are seen as matrices. EXPECTED and FOUND are their types, and WHOLE says that both are integers.
#define T double
#include "../common/numbers.cuh"

template <class Stored>
__device__ double value_of(Stored x) {
  if constexpr (same<Stored, Half> || same<Stored, BFloat>) return widen(x);
  else return x;
}

#define INFINITE double(__int_as_float(0x7f800000))

template <class Op>
__device__ double across_warp(double value, Op op) {
  for (int distance = 16; distance; distance /= 2) value = op(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}
__device__ double warp_sum(double value) { return across_warp(value, [](double a, double b) { return a + b; }); }
__device__ double warp_max(double value) { return across_warp(value, [](double a, double b) { return fmax(a, b); }); }

// Each warp leaves one of these, and the host adds them up.
struct Survey { double largest, positive, negative, nan, log_sum, usable; };

// This surveys the elements whose magnitude is under `limit`. A warp takes tiles of 32 by 32 elements,
// with a lane to each column. `by_row` and `by_column` may be null. Otherwise they get two numbers for
// each row or column: the sum of the logarithms of its magnitudes, and how many there were.
extern "C" __global__ void survey(const EXPECTED* matrix, Index rows, Index columns, double limit,
                                  double* by_row, double* by_column, Survey* surveys) {
  const Index warp = (Index(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  const Index warps = Index(gridDim.x) * blockDim.x / 32;
  const int lane = threadIdx.x % 32;
  const Index tiles_across = (columns + 31) / 32;
  Survey mine = {};
  for (Index tile = warp; tile < (rows + 31) / 32 * tiles_across; tile += warps) {
    const Index first_row = tile / tiles_across * 32;
    const Index column = tile % tiles_across * 32 + lane;
    double column_logs = 0, column_usable = 0;
    for (Index row = first_row; row < rows && row < first_row + 32; ++row) {
      const double value = column < columns ? value_of(matrix[row * columns + column]) : 0;
      mine.positive += value > 0;
      mine.negative += value < 0;
      mine.nan += value != value;
      const bool usable = value != 0 && fabs(value) < limit;
      const double logarithm = usable ? log(fabs(value)) : 0;
      if (usable) mine.largest = fmax(mine.largest, fabs(value));
      column_logs += logarithm;
      column_usable += usable;
      if (by_row) {
        const double row_logs = warp_sum(logarithm);
        const double row_usable = __popc(__ballot_sync(~0u, usable));
        if (lane < 2) atomicAdd(&by_row[2 * row + lane], lane ? row_usable : row_logs);
      }
    }
    mine.log_sum += column_logs;
    mine.usable += column_usable;
    if (by_column && column < columns) {
      atomicAdd(&by_column[2 * column], column_logs);
      atomicAdd(&by_column[2 * column + 1], column_usable);
    }
  }
  mine = {warp_max(mine.largest), warp_sum(mine.positive), warp_sum(mine.negative),
          warp_sum(mine.nan),     warp_sum(mine.log_sum),  warp_sum(mine.usable)};
  if (lane == 0) surveys[warp] = mine;
}

// Each warp leaves one of these too. `worst` is a multiple of what is allowed, and `worst_at` its index.
struct Differences { double off, not_finite, worst, worst_at, largest_gap, squared_gaps, squares, products; };

// An element may be off by max(rtol |expected|, share row_factor column_factor) + floor + atol.
// A null array of factors stands for ones, and a null `atol` for zeros.
extern "C" __global__ void compare(const EXPECTED* expected, const FOUND* found, Index size, Index columns,
                                   double rtol, double share, double floor, const double* row_factors,
                                   const double* column_factors, const double* atol, Differences* results) {
  const Index thread = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  Differences mine = {};
  for (Index i = thread; i < size; i += Index(gridDim.x) * blockDim.x) {
    const double want = value_of(expected[i]);
    const double got = value_of(found[i]);
    if (fabs(got - want) < INFINITE) {
      mine.squares += want * want;
      mine.products += want * (got - want);
    }
#if WHOLE  // Two large integers may be the same as doubles.
    if (got == want && (long long)found[i] == (long long)expected[i]) continue;
#else  // Equal infinities match, as do two NaNs.
    if (got == want || (got != got && want != want)) continue;
#endif

    double terms = share;
    if (row_factors) terms *= row_factors[i / columns];
    if (column_factors) terms *= column_factors[i % columns];
    const double allowed = fmax(rtol * fabs(want), terms) + floor + (atol ? atol[i] : 0);
    const bool finite = fabs(got - want) < INFINITE;
    const double gap = finite ? fmax(fabs(got - want), double(WHOLE)) : INFINITE;
    const double excess = finite ? gap / allowed : INFINITE;
    mine.off += excess > 1;
    mine.not_finite += !finite;
    mine.largest_gap = fmax(mine.largest_gap, gap);
    mine.squared_gaps += gap * gap;
    if (excess > mine.worst) {
      mine.worst = excess;
      mine.worst_at = i;
    }
  }
  const double worst = warp_max(mine.worst);
  const double first_at = -warp_max(mine.worst == worst ? -mine.worst_at : -INFINITE);
  mine = {warp_sum(mine.off), warp_sum(mine.not_finite), worst, first_at,
          warp_max(mine.largest_gap), warp_sum(mine.squared_gaps), warp_sum(mine.squares), warp_sum(mine.products)};
  if (threadIdx.x % 32 == 0) results[thread / 32] = mine;
}
