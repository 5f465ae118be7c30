// These combine one value per thread: by shuffles inside a warp, through shared memory across warps.
// Every thread gets the result, and the order is fixed, so the bits are the same on every run.
#pragma once
#include "vector.cuh"

constexpr int WARP = 32;

template <class Value>
__device__ Value from_partner(const Value& mine, int distance) {
  constexpr int WORDS = sizeof(Value) / 4;
  auto words = bit_cast<Array<unsigned, WORDS>>(mine);
  repeat<WORDS>([&](int i) { words[i] = __shfl_xor_sync(0xffffffff, words[i], distance); });
  return bit_cast<Value>(words);
}

// Combines COUNT threads of a warp that lie STRIDE apart. Both are powers of two.
template <int COUNT, int STRIDE = 1, class Value, class Combine>
__device__ Value warp_reduce(Value value, Combine combine) {
#pragma unroll
  for (int distance = STRIDE; distance < COUNT * STRIDE; distance *= 2)
    value = combine(value, from_partner(value, distance));
  return value;
}

// Combines part(0) ... part(COUNT - 1). The threads of a warp that lie STRIDE apart share the work.
template <int COUNT, int STRIDE, class Part, class Combine>
__device__ auto combine_parts(Part part, Combine combine) {
  constexpr int SHARING = COUNT <= 4 ? 1 : smaller(COUNT, WARP / STRIDE);
  const int first = threadIdx.x / STRIDE % SHARING;
  auto value = part(first);
#pragma unroll
  for (int i = SHARING; i < COUNT; i += SHARING) value = combine(value, part(first + i));
  return warp_reduce<SHARING, STRIDE>(value, combine);
}

// Does what warp_reduce does, for COUNT threads that may span the warps of a block of BLOCK threads.
// Each ROUND has its own shared memory and so needs one barrier only. Another barrier,
// such as that of another round, must come before the same round is used again.
template <int ROUND, int BLOCK, int COUNT, int STRIDE, class Value, class Combine>
__device__ Value block_reduce(Value value, Combine combine) {
  value = warp_reduce<smaller(COUNT, WARP / STRIDE), STRIDE>(value, combine);
  constexpr int WARPS = COUNT * STRIDE / WARP;
  if constexpr (WARPS > 1) {
    alignas(16) __shared__ Value of_warp[BLOCK / WARP][STRIDE];
    const int warp = threadIdx.x / WARP;
    const int lane = threadIdx.x % STRIDE;
    if (threadIdx.x % WARP < STRIDE) of_warp[warp][lane] = value;
    __syncthreads();
    const int first = warp / WARPS * WARPS;
    value = combine_parts<WARPS, STRIDE>([&](int i) { return of_warp[first + i][lane]; }, combine);
  }
  return value;
}

// Turns a way to combine two values into a way to combine two arrays of them.
template <class Combine>
struct Elementwise {
  template <class Value, int N>
  __device__ Array<Value, N> operator()(const Array<Value, N>& a, const Array<Value, N>& b) const {
    return tabulate<N>([&](int i) { return Combine{}(a[i], b[i]); });
  }
};
