// This is layernorm of one row, as an operation of common/slices.cuh.
// WEIGHT and BIAS say which of the two are given.
#pragma once
#include "row.cuh"

struct Layernorm : Arrays<1> {
  const T *weight, *bias;
  Real eps;

  using Stats = Moments;
  using Merge = MergeMoments;

  __device__ Row load(const Tile& tile) const { return Row::load(tile, inputs[0]); }

  __device__ PerSlice<Stats> reduce(const Tile& tile, Row& row) const {
    Moments moments = row.centre(tile);
    moments.squares = tile.reduce<1, Sum>([&](At at) {
      const Real distance = moments.centred(row.x[at]);
      return distance * distance;
    })[0];
    row.x.keep_packed();
    return {moments};
  }

  template <class Weight, class Bias>
  __device__ void write(const Tile& tile, const Row& row, Stats stats, Weight weight, Bias bias) const {
    const Real scale = stats.inverse_deviation(eps);
    tile.store(output, [&](At at) {
      Real value = stats.centred(row.x[at]) * scale;
      if (WEIGHT) value *= weight(at);
      if (BIAS) value += bias(at);
      return value;
    });
  }

  __device__ void rescale(const Tile& tile, const Row& row, PerSlice<Stats> stats) const {
    write(tile, row, stats[0], [&](At at) { return tile.along_row(weight, at); },
          [&](At at) { return tile.along_row(bias, at); });
  }
};
