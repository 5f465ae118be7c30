// Halves as storage: arithmetic on one is done in float, and rounded when it is stored.
#pragma once
struct __half {
  unsigned short bits;
  __half() = default;
  __half(float value) : bits(float_to_half(value)) {}
  operator float() const { return half_to_float(bits); }
};
using half = __half;
inline float __half2float(__half value) { return value; }
inline __half __float2half(float value) { return value; }
inline __half __float2half_rn(float value) { return value; }
