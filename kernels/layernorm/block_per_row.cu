// The discussion's kernel: a block per row, of as many threads as the row has vectors, up to a cap.
// The block walks the row once for its moments and once more to write it. Whether the second walk
// is served by a cache depends on how many rows are in flight, and so on the block's size.
#include "../common/reduce.cuh"
#include "moments.cuh"

extern "C" __global__ void __launch_bounds__(1024) layernorm(const T* x, const T* weight, const T* bias, T* y,
                                                             Real eps, Index length) {
  using Elements = Vector<VECTOR>;
  const MergeMoments merge;
  x += blockIdx.x * length, y += blockIdx.x * length;
  const Index first = threadIdx.x * VECTOR, stride = blockDim.x * VECTOR;

  const Real origin = origin_of(x[0], x[length / 2]);
  Moments moments = {};
#pragma unroll 4
  for (Index i = first; i < length; i += stride) {
    const Elements elements = Elements::load(x + i);
    Moments piece = {VECTOR, origin, 0, 0};
    repeat<VECTOR>([&](int e) { piece.mean += (elements[e] - origin) / VECTOR; });
    repeat<VECTOR>([&](int e) { piece.squares += piece.centred(elements[e]) * piece.centred(elements[e]); });
    moments = merge(moments, piece);
  }

  // The number of warps is known only at run time, so absent ones count as empty.
  __shared__ Moments of_warp[WARP];
  const int lane = threadIdx.x % WARP;
  moments = warp_reduce<WARP>(moments, merge);
  if (lane == 0) of_warp[threadIdx.x / WARP] = moments;
  __syncthreads();
  moments = warp_reduce<WARP>(lane < blockDim.x / WARP ? of_warp[lane] : Moments{}, merge);

  const Real scale = moments.inverse_deviation(eps);
#pragma unroll 4
  for (Index i = first; i < length; i += stride) {
    const Elements elements = Elements::load(x + i);
    Elements::of([&](int e) {
      Real value = moments.centred(elements[e]) * scale;
      if (WEIGHT) value *= Elements::load_cached(weight + i)[e];
      if (BIAS) value += Elements::load_cached(bias + i)[e];
      return value;
    }).store(y + i);
  }
}
