// This is the gradient of layernorm for one row. With n the normalised row and g = dy weight,
//   dx = (g - mean(g) - n mean(g n)) / deviation.
// The moments are found again from x, which is in registers anyway, so forward saves nothing.
#pragma once
#include "row.cuh"

struct RowGradient : Arrays<2> {
  const T* weight;
  Real eps;
  Held kept_weight;

  // A thread meets the same weights in every row. Packed halves take few enough registers to stay.
  static constexpr bool KEEPS_WEIGHT = WEIGHT && Vector<VECTOR>::PAIRED && !STAGED;

  struct Stats {
    Moments moments;
    Real g, g_centred;  // These are the sums of g and of g (x - mean).
  };

  struct Merge {
    __device__ static Stats identity() { return {}; }
    __device__ Stats operator()(Stats a, Stats b) const {
      const Moments both = MergeMoments{}(a.moments, b.moments);
      const auto recentred = [&](Stats s) { return s.g_centred + s.g * (s.moments.mean_from(both.origin) - both.mean); };
      return {both, a.g + b.g, recentred(a) + recentred(b)};
    }
  };

  struct Inputs { Held dy; Row row; };

  __device__ Inputs load(const Tile& tile) const { return {tile.load(inputs[0]), Row::load(tile, inputs[1])}; }

  __device__ Real g(const Tile& tile, const Inputs& in, At at) const {
    if constexpr (KEEPS_WEIGHT) return in.dy[at] * kept_weight[at];
    return WEIGHT ? in.dy[at] * tile.along_row(weight, at) : in.dy[at];
  }

  __device__ PerSlice<Stats> reduce(const Tile& tile, Inputs& in) const {
    Moments moments = in.row.centre(tile);
    Array<Real, 3> sums = {};
    tile.each([&](At at) {
      const Real distance = moments.centred(in.row.x[at]);
      const Real gradient = g(tile, in, at);
      sums[0] += distance * distance;
      sums[1] += gradient;
      sums[2] += gradient * distance;
    });
    sums = tile.across_slice<1, Sum>(sums);
    in.dy.keep_packed();
    in.row.x.keep_packed();
    moments.squares = sums[0];
    return {Stats{moments, sums[1], sums[2]}};
  }

  // Writes dx, and shows `also` each normalised element on the way.
  template <class F>
  __device__ void write(const Tile& tile, const Inputs& in, Stats stats, F also) const {
    const Real scale = stats.moments.inverse_deviation(eps);
    const Real share = inverse(stats.moments.count);
    const Real mean_g = stats.g * share;
    const Real mean_gn = stats.g_centred * scale * share;
    const auto gradient = [&](At at) {
      const Real normalised = stats.moments.centred(in.row.x[at]) * scale;
      also(at, normalised);
      return (g(tile, in, at) - mean_g - normalised * mean_gn) * scale;
    };
    // A constant row's gradient is g / sqrt(eps), which a tiny eps takes past float16's range.
    // There alone it saturates: elsewhere, loss scaling relies on seeing the overflow.
    if (!same<T, Half> || stats.moments.squares != 0) return tile.store(output, gradient);
    tile.store(output, [&](At at) {
      const Real value = gradient(at);
      return fabs(value) > 65504 ? copysign(Real(65504), value) : value;
    });
  }
};
