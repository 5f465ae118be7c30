// The discussion's composed softmax: CUDA.jl's general reduction and broadcast, launched in turn for
// the maximum, exp(x - maximum), the sum and the division. They serve arrays of any shape, and pay
// for it twice. Every element's Cartesian index is worked out by 64-bit divisions. And a reduction's
// threads run along the reduced axis even where that is strided, so that neighbouring threads read
// addresses far apart.
//
// The host defines RANK, the number of axes, T, the element type, and STEP, the step's formula.
// Real is the type of the arithmetic: T itself, or float for halves, which widen and narrow convert.
// Index is a 64-bit integer.
#include "../common/numbers.cuh"

// The steps use the library's exact functions, and a true division.
struct Math {
  __device__ static Real exp_of(Real x) { return exp(x); }
  __device__ static Real log_of(Real x) { return log(x); }
  __device__ static Real quotient(Real a, Real b) { return a / b; }
};
#include "steps.cuh"

// A size or a position along each axis. As in Julia, the contiguous axis comes first.
struct Axes {
  Index at[RANK];
};

__device__ inline Index product(const Axes& sizes) {
  Index count = 1;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) count *= sizes.at[axis];
  return count;
}

// Turns a linear index into a position, with a division for each axis but the last.
__device__ inline Axes cartesian(Index linear, const Axes& sizes) {
  Axes position;
#pragma unroll
  for (int axis = 0; axis < RANK - 1; ++axis) {
    const Index rest = linear / sizes.at[axis];
    position.at[axis] = linear - rest * sizes.at[axis];
    linear = rest;
  }
  position.at[RANK - 1] = linear;
  return position;
}

// An array with its own sizes. Along an axis of size 1, every position means the same element.
template <class Value>
struct Tensor {
  Value* data;
  Axes sizes;

  __device__ Value& operator[](const Axes& position) const {
    Index linear = 0;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis)
      linear = linear * sizes.at[axis] + (sizes.at[axis] == 1 ? 0 : position.at[axis]);
    return data[linear];
  }
};

#ifdef REDUCTION
// STEP::combine is fmax or +, and STEP::identity the value that it leaves alone. STEP::of gives the
// element itself, except that log-softmax sums exponentials.
__device__ inline Real warp_total(Real value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    value = STEP::combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  return value;
}

// A block takes one slice, or one of several interleaved parts of it where slices are few.
// `reduced` has a slice's sizes, and `totals` those of the other axes. Each part has its own totals.
extern "C" __global__ void __launch_bounds__(1024)
cartesian_reduce(Tensor<const T> x, Tensor<Real> totals, Axes reduced) {
  const Index slices = product(totals.sizes);
  const Index part = blockIdx.x / slices;
  const Index parts = gridDim.x / slices;
  const Axes slice = cartesian(blockIdx.x % slices, totals.sizes);  // 64-bit divisions

  Real total = STEP::identity;
  for (Index i = part * blockDim.x + threadIdx.x; i < product(reduced); i += parts * blockDim.x) {
    Axes position = cartesian(i, reduced);  // and more of them, for every element
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis)
      position.at[axis] = max(slice.at[axis], position.at[axis]);
    total = STEP::combine(total, STEP::of(widen(x[position])));
  }

  __shared__ Real of_warp[32];
  total = warp_total(total);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = total;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  total = warp_total(threadIdx.x < blockDim.x / 32 ? of_warp[threadIdx.x] : STEP::identity);
  totals.data += part * slices;
  if (threadIdx.x == 0) totals[slice] = total;
}
#else
// A thread takes one element. STEP::of is exp(a - total) or a / total; only backward has a `b`.
// The host says whether this step has that SECOND input, and whether it has TOTALS.
extern "C" __global__ void cartesian_broadcast(Tensor<const T> a, Tensor<const T> b,
                                               Tensor<const Real> totals, Tensor<T> out) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= product(out.sizes)) return;
  const Axes position = cartesian(i, out.sizes);
  const Real second = SECOND ? widen(b[position]) : 0;
  const Real total = TOTALS ? totals[position] : 0;
  out[position] = narrow(STEP::of(widen(a[position]), second, total));
}
#endif
