// What the CRF's three recurrences share. A block takes one sequence, and each step combines a
// vector of TAGS numbers with the matrix of transitions. SPLIT neighbouring threads own one tag
// of the result and share out the terms that make it.
//
// Everything stays in log space, with a peak for each tag, so no score is too extreme. The cheaper
// form, a product with exp(transitions), underflows when a likely tag follows only unlikely ones.
#pragma once
#include "../common/reduce.cuh"

constexpr int TERMS = (TAGS + 4 * SPLIT - 1) / (4 * SPLIT) * 4;  // for each thread
constexpr int PADDED = TERMS * SPLIT;
constexpr int AHEAD = 8;  // steps by which memory is asked for before it is needed

__device__ inline Real impossible() { return __uint_as_float(0xff800000); }  // -inf
__device__ inline Real not_a_number() { return __uint_as_float(0x7fffffff); }

__device__ inline int own_tag() { return threadIdx.x / SPLIT; }
__device__ inline bool leads() { return threadIdx.x % SPLIT == 0 && own_tag() < TAGS; }
__device__ inline int other_tag(int term) { return (term / 4 * SPLIT + threadIdx.x % SPLIT) * 4 + term % 4; }

// This block's entries in an array of (time, batch, TAGS).
struct Sequence {
  int batch;
  __device__ Index row(int time) const { return Index(time) * batch + blockIdx.x; }
  __device__ Index mine(int time) const { return row(time) * TAGS + min(own_tag(), TAGS - 1); }
};

// The scores between a thread's own tag and its terms' tags: in registers if ON_CHIP.
struct Transitions {
  const Real* matrix;
  int pitch;
  Real held[ON_CHIP ? TERMS : 1];

  __device__ Transitions(const Real* all, int own_pitch, int other_pitch)
      : matrix(all + min(own_tag(), TAGS - 1) * own_pitch), pitch(other_pitch) {
    if constexpr (ON_CHIP) repeat<TERMS>([&](int term) { held[term] = fetch(term); });
  }
  __device__ Real fetch(int term) const { return other_tag(term) < TAGS ? matrix[other_tag(term) * pitch] : impossible(); }

  // Calls visit(other tag, score, term) for each of this thread's terms.
  template <class F>
  __device__ void each(F visit) const {
    if constexpr (ON_CHIP) {
      repeat<TERMS>([&](int term) { visit(other_tag(term), held[term], term); });
    } else {
#pragma unroll 8
      for (int term = 0; term < TERMS; ++term) visit(other_tag(term), fetch(term), term);
    }
  }
};

// Two vectors in shared memory, for even and odd steps, so that a step needs one barrier.
struct alignas(16) Vectors {
  Real of_step[2][PADDED];

  __device__ Real* operator[](int time) { return of_step[time & 1]; }
  __device__ void pad(Real value) {
    for (int i = TAGS + threadIdx.x; i < PADDED; i += blockDim.x) of_step[0][i] = of_step[1][i] = value;
  }
};

// Every warp works these out for itself, which needs no barrier.
template <class Combine, class F>
__device__ Real over_tags(F term) {
  Real value = Combine::identity;
  for (int tag = threadIdx.x % WARP; tag < TAGS; tag += WARP) value = Combine{}(value, term(tag));
  return warp_reduce<WARP>(value, Combine{});
}

// Scores are kept near zero by taking off their largest, and what was taken adds up in a double.
__device__ inline Real level_of(const Real* scores) {
  const Real largest = over_tags<Max>([&](int tag) { return scores[tag]; });
  return largest > LOWEST ? largest : 0;
}

// The sequence's length, or -1 if that is out of range.
__device__ inline int checked_length(const int* lengths, int longest) {
  const int length = lengths ? lengths[blockIdx.x] : longest;
  return length < 0 || length > longest ? -1 : length;
}
