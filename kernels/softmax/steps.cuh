// These are the formulas of the steps of a composed softmax. The host picks one by defining STEP.
// A reduction's formula takes an element. A broadcast's takes an element of each input, and the
// total of their slice. The file that includes this one first says what arithmetic `Math` is.
#pragma once
#include "../common/numbers.cuh"

struct Largest {
  static constexpr Real identity = LOWEST;  // the most negative finite value
  __device__ static Real of(Real x) { return x; }
  __device__ static Real combine(Real a, Real b) { return fmax(a, b); }
};
struct Total {
  static constexpr Real identity = 0;
  __device__ static Real of(Real x) { return x; }
  __device__ static Real combine(Real a, Real b) { return a + b; }
};
struct TotalExp : Total { __device__ static Real of(Real x) { return Math::exp_of(x); } };

struct Subtract { __device__ static Real of(Real x, Real, Real peak) { return x - peak; } };
struct SubtractExp { __device__ static Real of(Real x, Real, Real peak) { return Math::exp_of(x - peak); } };
struct SubtractLog { __device__ static Real of(Real x, Real, Real sum) { return x - Math::log_of(sum); } };
struct Divide { __device__ static Real of(Real x, Real, Real sum) { return Math::quotient(x, sum); } };
struct Multiply { __device__ static Real of(Real dy, Real y, Real) { return dy * y; } };
struct Gradient { __device__ static Real of(Real dy, Real y, Real sum) { return y * (dy - sum); } };
struct LogGradient { __device__ static Real of(Real dy, Real y, Real sum) { return dy - Math::exp_of(y) * sum; } };
