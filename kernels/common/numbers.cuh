// There are four storage types, and each has a type that arithmetic on it is done in.
// The host chooses the storage type by defining T.
#pragma once
#include "ptx.cuh"

struct Half { unsigned short bits; };
struct BFloat { unsigned short bits; };

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

__device__ inline float widen(Half x) { return half_to_float(x.bits); }
__device__ inline float widen(BFloat x) { return __uint_as_float(unsigned(x.bits) << 16); }
__device__ inline float widen(float x) { return x; }
__device__ inline double widen(double x) { return x; }

using Real = decltype(widen(T{}));  // This is double for double, and float for the rest.
using Index = long long;            // Arrays may have more than 2^31 elements.

template <class Stored = T>
__device__ Stored narrow(Real x) {
  if constexpr (same<Stored, Half>) return {float_to_half(x)};
  else if constexpr (same<Stored, BFloat>) return {float_to_bfloat(x)};
  else return x;
}

// This is the most negative finite value. Unlike -inf, it can be subtracted from -inf.
constexpr Real LOWEST = Real(same<Real, float> ? -3.4028234663852886e38 : -1.7976931348623157e308);

__device__ inline float exponential(float x) { return fast_exp2(x * 1.4426950408889634f); }
__device__ inline double exponential(double x) { return exp(x); }
__device__ inline float logarithm(float x) { return __logf(x); }
__device__ inline double logarithm(double x) { return log(x); }
__device__ inline float inverse(float x) { return __fdividef(1.0f, x); }
__device__ inline double inverse(double x) { return 1.0 / x; }
__device__ inline float inverse_root(float x) { return rsqrtf(x); }
__device__ inline double inverse_root(double x) { return rsqrt(x); }

__host__ __device__ constexpr int smaller(int a, int b) { return a < b ? a : b; }
// Returns the smallest power of two that is at least n.
__host__ __device__ constexpr int next_power_of_two(int n) { return n <= 1 ? 1 : 2 * next_power_of_two((n + 1) / 2); }

struct Sum {
  static constexpr Real identity = 0;
  __device__ Real operator()(Real a, Real b) const { return a + b; }
};

struct Max {
  static constexpr Real identity = LOWEST;
  __device__ Real operator()(Real a, Real b) const { return fmax(a, b); }
};

// An Array can be passed and returned. Indexed by constants, it lives in registers.
template <class Value, int N>
struct Array {
  Value values[N];
  __device__ Value& operator[](int i) { return values[i]; }
  __device__ const Value& operator[](int i) const { return values[i]; }
};

// Calls f(0) ... f(N - 1), unrolled, so that the index is a constant.
template <int N, class F>
__device__ __forceinline__ void repeat(F f) {
#pragma unroll
  for (int i = 0; i < N; ++i) f(i);
}

template <int N, class F>
__device__ __forceinline__ auto tabulate(F f) {
  Array<decltype(f(0)), N> table;
  repeat<N>([&](int i) { table[i] = f(i); });
  return table;
}
