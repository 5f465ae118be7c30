// One unit of an LSTM at one step, forward and backward. Gates are in PyTorch's order: i, f, g, o.
#pragma once
#include "../common/numbers.cuh"

using Gates = Array<Real, 4>;

__device__ inline Real sigmoid(Real x) { return inverse(1 + exponential(-x)); }

__device__ inline Gates activate(Gates sums) {
  return {sigmoid(sums[0]), sigmoid(sums[1]), tanh(sums[2]), sigmoid(sums[3])};
}

struct Cell { Real h, c; };

__device__ inline Cell advance(Gates gates, Real c_before) {
  const auto [i, f, g, o] = gates.values;
  const Real c = f * c_before + i * g;
  return {o * tanh(c), c};
}

// The gradient for the gates' sums. `dc` goes in for this step's c and comes out for the last's.
__device__ inline Gates retreat(Gates gates, Real c_before, Real c, Real dh, Real& dc) {
  const auto [i, f, g, o] = gates.values;
  const Real squashed = tanh(c), total = dc + dh * o * (1 - squashed * squashed);
  dc = total * f;
  return {total * g * i * (1 - i), total * c_before * f * (1 - f), total * i * (1 - g * g),
          dh * squashed * o * (1 - o)};
}

// A sequence takes part in the steps before its length, and carries its state through the others.
// A negative length counts as long: that sequence's state was set to NaN, which then spreads.
__device__ inline unsigned length_of(const int* lengths, int sequence) { return lengths ? lengths[sequence] : -1; }
