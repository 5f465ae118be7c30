// This finds a mean and a variance without cancellation.
//
// Values are measured from an element of the row, their `origin`, so a large common offset costs
// no precision and a constant row is exactly zero. Parts join by the update of Chan, Golub and
// LeVeque, which never subtracts two large sums of squares.
#pragma once
#include "../common/numbers.cuh"

// An outlier as the origin would cost every other element its precision. So the origin is
// whichever of two elements is nearer zero. Halves have too few digits to notice.
__device__ inline Real origin_of(T one, T other) {
  return sizeof(T) == 2 || fabs(widen(one)) < fabs(widen(other)) ? widen(one) : widen(other);
}

struct Moments {
  Real count, origin;
  Real mean;     // This is the mean of x - origin.
  Real squares;  // This is the sum of squared distances from the mean.

  // Halves have too few digits to notice the rounding of origin + mean, which saves a subtraction.
  __device__ Real centred(Real x) const { return sizeof(T) == 2 ? x - (origin + mean) : (x - origin) - mean; }
  __device__ Real mean_from(Real other) const { return (origin - other) + mean; }

  // Squares that overflowed would give 0 here, and a row of plausible zeros. The last term makes it NaN.
  __device__ Real inverse_deviation(Real eps, Real inverse_count) const {
    const Real variance = squares * inverse_count + eps;
    return inverse_root(variance) + (variance - variance);
  }
  __device__ Real inverse_deviation(Real eps) const { return inverse_deviation(eps, inverse(count)); }
};

struct MergeMoments {
  __device__ static Moments identity() { return {}; }
  __device__ Moments operator()(Moments a, Moments b) const {
    const Real count = a.count + b.count;
    const Real share = b.count * inverse(fmax(count, Real(1)));
    const Real origin = a.count > 0 ? a.origin : b.origin;
    const Real gap = b.mean_from(origin) - a.mean;
    return {count, origin, a.mean + gap * share,
            a.squares + b.squares + gap * (gap * (a.count * share))};
  }
};
