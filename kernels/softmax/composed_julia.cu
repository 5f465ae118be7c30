// The discussion's composed softmax: CUDA.jl's general reduction and broadcast, a pass for each step.
// They serve arrays of any shape, and pay for it twice. Every element's Cartesian index is worked
// out by 64-bit divisions. And a reduction's threads run along the reduced axis even where that is
// strided, so that neighbouring threads read addresses far apart.
#include "../common/reduce.cuh"

// The library's exact functions, and a true division.
struct Math {
  __device__ static Real exp_of(Real x) { return exp(x); }
  __device__ static Real log_of(Real x) { return log(x); }
  __device__ static Real quotient(Real a, Real b) { return a / b; }
};
#include "steps.cuh"

// A size or a position along each axis. As in Julia, the contiguous axis comes first.
using Axes = Array<Index, RANK>;

__device__ inline Index product(const Axes& sizes) {
  Index count = 1;
  repeat<RANK>([&](int axis) { count *= sizes[axis]; });
  return count;
}

__device__ inline Axes cartesian(Index linear, const Axes& sizes) {
  Axes position;
  repeat<RANK - 1>([&](int axis) {
    const Index rest = linear / sizes[axis];
    position[axis] = linear - rest * sizes[axis];
    linear = rest;
  });
  position[RANK - 1] = linear;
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
    for (int axis = RANK - 1; axis >= 0; --axis) linear = linear * sizes[axis] + (sizes[axis] == 1 ? 0 : position[axis]);
    return data[linear];
  }
};

#ifdef REDUCTION
// A block takes one slice, or one of several interleaved parts of it where slices are few.
// `reduced` has a slice's sizes, and `totals` those of the other axes. Each part has its own totals.
extern "C" __global__ void __launch_bounds__(1024) cartesian_reduce(Tensor<const T> x, Tensor<Real> totals, Axes reduced) {
  const STEP combine;
  const Index slices = product(totals.sizes);
  const Index part = blockIdx.x / slices;
  const Index parts = gridDim.x / slices;
  const Axes slice = cartesian(blockIdx.x % slices, totals.sizes);

  Real total = STEP::identity;
  for (Index i = part * blockDim.x + threadIdx.x; i < product(reduced); i += parts * blockDim.x) {
    const Axes within = cartesian(i, reduced);
    const Axes position = tabulate<RANK>([&](int axis) { return max(slice[axis], within[axis]); });
    total = combine(total, STEP::of(widen(x[position])));
  }

  __shared__ Real of_warp[WARP];
  total = warp_reduce<WARP>(total, combine);
  if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = total;
  __syncthreads();
  if (threadIdx.x >= WARP) return;
  total = threadIdx.x < blockDim.x / WARP ? of_warp[threadIdx.x] : STEP::identity;
  total = warp_reduce<WARP>(total, combine);
  totals.data += part * slices;
  if (threadIdx.x == 0) totals[slice] = total;
}
#else
// A thread takes one element. The host says whether this step has a second input, and totals.
extern "C" __global__ void cartesian_broadcast(Tensor<const T> a, Tensor<const T> b, Tensor<const Real> totals,
                                               Tensor<T> out) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= product(out.sizes)) return;
  const Axes position = cartesian(i, out.sizes);
  const Real second = SECOND ? widen(b[position]) : 0;
  const Real total = TOTALS ? totals[position] : 0;
  out[position] = narrow(STEP::of(widen(a[position]), second, total));
}
#endif
