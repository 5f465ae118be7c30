// A Row is a thread's share of one row. Both directions start by finding its mean.
#pragma once
#include "../common/slices.cuh"
#include "moments.cuh"

struct Row {
  Held x;
  T first, middle;  // One of these two elements becomes the origin.

  __device__ static Row load(const Tile& tile, const T* x) {
    return {tile.load(x), x[tile.origin], x[tile.origin + tile.count() / 2]};
  }

  // Finds all moments but `squares`. Those take a second round, which is cheap in registers.
  __device__ Moments centre(const Tile& tile) {
    const Real count = tile.count();
    const Real from = origin_of(first, middle);
    const Real sum = tile.reduce<0, Sum>([&](At at) { return x[at] - from; })[0];
    x.keep_packed();
    return {count, from, sum * inverse(fmax(count, Real(1))), 0};
  }
};
