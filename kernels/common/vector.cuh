// A Vector is N adjacent elements that one instruction moves. Memory is fastest in accesses of 16 bytes.
// Halves stay packed two to a register until the moment they are used.
#pragma once
#include "numbers.cuh"

template <int BYTES> struct Access;
template <> struct Access<2> { using Bits = unsigned short; };
template <> struct Access<4> { using Bits = unsigned; };
template <> struct Access<8> { using Bits = uint2; };
template <> struct Access<16> { using Bits = uint4; };

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "a bit cast keeps the size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

constexpr int WIDE = 16 / sizeof(T);  // The widest vector has this many elements.

// Returns how many elements an address lies past a boundary of 16 bytes.
__device__ inline int phase_of(const T* address) { return (unsigned long long)address % 16 / sizeof(T); }

template <int N>
struct Vector {
  using Bits = typename Access<N * sizeof(T)>::Bits;
  static constexpr bool PAIRED = sizeof(T) == 2 && N > 1;
  Bits bits;

  __device__ static Vector load(const T* from) { return {*reinterpret_cast<const Bits*>(from)}; }

  // Use this for data that many threads read and none writes, such as weights.
  __device__ static Vector load_cached(const T* from) {
    return {__ldg(reinterpret_cast<const Bits*>(from))};
  }

  // Returns the elements from `phase` on, of two adjacent vectors of 16 bytes. Registers cannot be
  // indexed, so the words are shifted by each bit of the distance in turn.
  __device__ static Vector load_straddling(const T* from, int phase) {
    auto words = bit_cast<Array<unsigned, 8>>(Array<Vector, 2>{{load_cached(from), load_cached(from + N)}});
    const int bytes = phase * sizeof(T);
    repeat<6>([&](int i) { words[i] = bytes & 8 ? words[i + 2] : words[i]; });
    repeat<5>([&](int i) { words[i] = bytes & 4 ? words[i + 1] : words[i]; });
    return {bit_cast<Bits>(tabulate<4>([&](int i) {
      return unsigned(((unsigned long long)words[i + 1] << 32 | words[i]) >> 8 * (bytes & 2));
    }))};
  }

  // Loads a vector that may jut out of its array. This is slow, and gives zeros outside.
  __device__ static Vector load_between(const T* from, const T* begin, const T* end) {
    return {bit_cast<Bits>(tabulate<N>([&](int i) { return from + i >= begin && from + i < end ? from[i] : T{}; }))};
  }

  __device__ void store(T* to) const { store_whole(reinterpret_cast<Bits*>(to), bits); }
  __device__ void store_shared(T* to) const { *reinterpret_cast<Bits*>(to) = bits; }

  __device__ Real operator[](int i) const {
    if constexpr (PAIRED) {
      const unsigned pair = bit_cast<Array<unsigned, N / 2>>(bits)[i / 2];
      if constexpr (same<T, BFloat>) return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
      else return half_to_float(i % 2 ? pair >> 16 : pair);
    } else {
      return widen(bit_cast<Array<T, N>>(bits)[i]);
    }
  }

  // Returns the vector of value(0) ... value(N - 1), rounded to T.
  template <class F>
  __device__ static Vector of(F value) {
    if constexpr (PAIRED) {
      return {bit_cast<Bits>(tabulate<N / 2>([&](int i) {
        const float low = value(2 * i);
        const float high = value(2 * i + 1);
        return same<T, BFloat> ? floats_to_bfloats(low, high) : floats_to_halves(low, high);
      }))};
    } else {
      return {bit_cast<Bits>(tabulate<N>([&](int i) { return narrow(value(i)); }))};
    }
  }

  // Called between two passes, this stops the compiler from keeping widened copies of halves,
  // which would take twice the registers.
  __device__ void keep_packed() {
    if constexpr (PAIRED) {
      auto pairs = bit_cast<Array<unsigned, N / 2>>(bits);
      repeat<N / 2>([&](int i) { forget(pairs[i]); });
      bits = bit_cast<Bits>(pairs);
    }
  }
};
