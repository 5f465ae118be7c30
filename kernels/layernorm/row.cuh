// A team's share of one row, and the first step of both directions: finding its mean.
#pragma once
#include "../common/slices.cuh"
#include "moments.cuh"

struct Row {
  Held x;
  T first, middle;  // one of them becomes the origin

  __device__ static Row load(const Tile& tile, const T* x) {
    return {tile.load(x), x[tile.origin], x[tile.origin + tile.count() / 2]};
  }

  // All but `squares`, which takes a second round. The row is in registers, so that is cheap.
  __device__ Moments centre(const Tile& tile) {
    const Real count = tile.count(), from = origin_of(first, middle);
    const Real sum = tile.reduce<0, Sum>([&](At at) { return x[at] - from; })[0];
    x.keep_packed();
    return {count, from, sum * inverse(fmax(count, Real(1))), 0};
  }
};
