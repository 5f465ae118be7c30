// This is one unit of an LSTM at one step, forward and backward.
// The gates are in PyTorch's order: input (i), forget (f), candidate (g) and output (o).
#pragma once
#include "../common/numbers.cuh"

using Gates = Array<Real, 4>;

__device__ inline Real sigmoid(Real x) { return inverse(1 + exponential(-x)); }

__device__ inline Gates activate(Gates sums) {
  return {sigmoid(sums[0]), sigmoid(sums[1]), tanh(sums[2]), sigmoid(sums[3])};
}

struct Cell { Real h, c; };

__device__ inline Cell cell_forward(Gates gates, Real c_before) {
  const auto [i, f, g, o] = gates.values;
  const Real c = f * c_before + i * g;
  return {o * tanh(c), c};
}

// Returns the gradient of the gates' sums. `dc` comes in as the gradient of this step's c,
// and goes out as that of the previous step's.
__device__ inline Gates cell_backward(Gates gates, Real c_before, Real c, Real dh, Real& dc) {
  const auto [i, f, g, o] = gates.values;
  const Real tanh_c = tanh(c);
  const Real dc_total = dc + dh * o * (1 - tanh_c * tanh_c);
  dc = dc_total * f;
  return {dc_total * g * i * (1 - i),
          dc_total * c_before * f * (1 - f),
          dc_total * i * (1 - g * g),
          dh * tanh_c * o * (1 - o)};
}

// A sequence takes part in the steps before its length, and carries its state through the others.
// The result is unsigned, so -1 is longer than any sequence. A negative length in `lengths` also
// counts as long: that sequence's state was set to NaN, which then reaches all of its results.
__device__ inline unsigned length_of(const int* lengths, int sequence) {
  return lengths ? lengths[sequence] : -1;
}
