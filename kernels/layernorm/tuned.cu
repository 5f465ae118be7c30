// Layernorm with the row held in registers, those of a whole cluster if it is long:
// one read and one write. WEIGHT and BIAS say which of the two are given.
#include "row.cuh"

struct Layernorm {
  const T *x, *weight, *bias;
  T* y;
  Real eps;

  using Stats = Moments;
  using Merge = MergeMoments;

  __device__ Row load(const Tile& tile) const { return Row::load(tile, x); }

  __device__ PerSlice<Stats> reduce(const Tile& tile, Row& row) const {
    Moments moments = row.centre(tile);
    moments.squares = tile.reduce<1, Sum>([&](At at) {
      const Real distance = moments.centred(row.x[at]);
      return distance * distance;
    })[0];
    row.x.keep_packed();
    return {moments};
  }

  __device__ void rescale(const Tile& tile, const Row& row, PerSlice<Stats> stats) const {
    const Real scale = stats[0].inverse_deviation(eps);
    tile.store(y, [&](At at) {
      Real value = stats[0].centred(row.x[at]) * scale;
      if (WEIGHT) value *= tile.along_row(weight, at);
      if (BIAS) value += tile.along_row(bias, at);
      return value;
    });
  }
};

SLICE_KERNEL layernorm(const T* x, const T* weight, const T* bias, T* y, Real eps, Shape shape, Cut cut,
                       void* workspace) {
  for_each_slice(Layernorm{x, weight, bias, y, eps}, shape, cut, workspace);
}
