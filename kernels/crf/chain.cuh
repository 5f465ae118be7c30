// What the CRF's three recurrences share. A block takes one sequence, and each step combines a
// vector of TAGS numbers with the matrix of transitions. SPLIT neighbouring threads own one tag
// of the result and share out the terms that make it. Where that matrix is too much for one block,
// a cluster takes the sequence: each block owns OWN tags, and sends the others its results.
//
// Everything stays in log space, with a peak for each tag, so no score is too extreme. The cheaper
// form, a product with exp(transitions), underflows when a likely tag follows only unlikely ones.
#pragma once
#include "../common/reduce.cuh"

constexpr int TERMS = (TAGS + 4 * SPLIT - 1) / (4 * SPLIT) * 4;  // for each thread
constexpr int PADDED = TERMS * SPLIT < OWN * CLUSTER ? OWN * CLUSTER : TERMS * SPLIT;
constexpr int AHEAD = 8;  // steps by which memory is asked for before it is needed

__device__ inline Real impossible() { return __uint_as_float(0xff800000); }  // -inf
__device__ inline Real not_a_number() { return __uint_as_float(0x7fffffff); }

__device__ inline int own_sequence() { return blockIdx.x / CLUSTER; }
__device__ inline int own_rank() { return blockIdx.x % CLUSTER; }
__device__ inline int own_tag() { return own_rank() * OWN + threadIdx.x / SPLIT; }
__device__ inline bool leads() { return threadIdx.x % SPLIT == 0 && threadIdx.x < OWN * SPLIT && own_tag() < TAGS; }
__device__ inline bool concludes() { return own_rank() == 0 && threadIdx.x < WARP; }
__device__ inline int other_tag(int term) { return (term / 4 * SPLIT + threadIdx.x % SPLIT) * 4 + term % 4; }

// This block's entries in an array of (time, batch, TAGS).
struct Sequence {
  int batch;
  __device__ Index row(int time) const { return Index(time) * batch + own_sequence(); }
  __device__ Index mine(int time) const { return row(time) * TAGS + min(own_tag(), TAGS - 1); }
};

// The scores between a thread's own tag and its terms' tags. If ON_CHIP, the first HELD are in registers
// and the rest in shared memory. Otherwise they are read at every step.
struct Transitions {
  struct alignas(16) Four : Array<Real, 4> {};
  const Real* matrix;
  int pitch;
  Real held[ON_CHIP ? HELD : 1];

  __device__ static Four& in_shared(int term) {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<Four*>(memory)[(term - HELD) / 4 * THREADS + threadIdx.x];
  }

  __device__ Transitions(const Real* all, int own_pitch, int other_pitch)
      : matrix(all + min(own_tag(), TAGS - 1) * own_pitch), pitch(other_pitch) {
    if constexpr (ON_CHIP) {
      repeat<HELD>([&](int term) { held[term] = fetch(term); });
#pragma unroll 4
      for (int term = HELD; term < TERMS; term += 4) in_shared(term) = {tabulate<4>([&](int e) { return fetch(term + e); })};
    }
  }
  __device__ Real fetch(int term) const { return other_tag(term) < TAGS ? matrix[other_tag(term) * pitch] : impossible(); }

  // Calls visit(other tag, score, term) for each of this thread's terms.
  template <class F>
  __device__ void each(F visit) const {
    if constexpr (ON_CHIP) {
      if (TERMS > 48) __syncwarp();  // or the compiler keeps one pass's sums for the next, and spills
      repeat<HELD>([&](int term) { visit(other_tag(term), held[term], term); });
#pragma unroll 4
      for (int term = HELD; term < TERMS; term += 4) {
        const Four scores = in_shared(term);
        repeat<4>([&](int e) { visit(other_tag(term) + e, scores[e], term + e); });
      }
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

// The barrier between two steps. In a cluster it also fills in the other blocks' parts of the vectors.
struct Meeting {
#if CLUSTER > 1
  ByteCounter* counter;
  int turn = 0;

  // The vectors must be padded by now.
  __device__ Meeting() {
    __shared__ ByteCounter counters[2];
    counter = counters;
    if (threadIdx.x == 0) open_counter(&counter[0]), open_counter(&counter[1]);
    __syncthreads();
    cluster_arrive(), cluster_wait();
  }
  __device__ void share(Real* one, Real* other = nullptr) {
    constexpr int WORDS = OWN * sizeof(Real) / 16, SENT = WORDS * (CLUSTER - 1);
    const int count = other ? 2 * SENT : SENT;
    __syncthreads();
    if (threadIdx.x == 0) expect_bytes(&counter[turn % 2], 16 * count);
    for (int i = threadIdx.x; i < count; i += THREADS) {
      uint4* const word = reinterpret_cast<uint4*>(i < SENT ? one : other) + own_rank() * WORDS + i % WORDS;
      send(word, *word, &counter[turn % 2], (own_rank() + 1 + i % SENT / WORDS) % CLUSTER);
    }
    await_bytes(&counter[turn % 2], turn / 2), ++turn;
  }
#else
  __device__ void share(Real*, Real* = nullptr) { __syncthreads(); }
#endif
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
  const int length = lengths ? lengths[own_sequence()] : longest;
  return length < 0 || length > longest ? -1 : length;
}
