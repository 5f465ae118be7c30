// The CRF's three recurrences all work in this way. A block takes one sequence, and each step combines
// a vector of TAGS numbers with the matrix of transitions. Each tag of the result has one *term* for
// every tag of the vector. THREADS_PER_TAG neighbouring threads own a tag and share out its terms.
// Where the matrix is too much for one block, a cluster takes the sequence: each block owns
// TAGS_PER_BLOCK tags, and sends its results to the others.
//
// Everything stays in log space, with a peak for each tag, so no score is too extreme. The cheaper
// form, a product with exp(transitions), underflows when a likely tag follows only unlikely ones.
#pragma once
#include "../common/reduce.cuh"

// A thread has this many terms, which come in fours.
constexpr int TERMS = (TAGS + 4 * THREADS_PER_TAG - 1) / (4 * THREADS_PER_TAG) * 4;
// A vector is padded to have room for every term that is read, and every tag that is sent.
constexpr int TAGS_READ = TERMS * THREADS_PER_TAG;
constexpr int TAGS_SENT = TAGS_PER_BLOCK * CLUSTER;
constexpr int PADDED_TAGS = TAGS_READ < TAGS_SENT ? TAGS_SENT : TAGS_READ;
constexpr int PREFETCH_STEPS = 8;  // Emissions are brought into L2 this many steps early.

__device__ inline Real impossible() { return __uint_as_float(0xff800000); }  // This is -inf.
__device__ inline Real not_a_number() { return __uint_as_float(0x7fffffff); }

__device__ inline int own_sequence() { return blockIdx.x / CLUSTER; }
__device__ inline int own_rank() { return blockIdx.x % CLUSTER; }
__device__ inline int own_tag() { return own_rank() * TAGS_PER_BLOCK + threadIdx.x / THREADS_PER_TAG; }

// Returns the tag that one of this thread's terms pairs with its own.
__device__ inline int other_tag(int term) {
  return (term / 4 * THREADS_PER_TAG + threadIdx.x % THREADS_PER_TAG) * 4 + term % 4;
}

// The first of a tag's threads writes that tag's results.
__device__ inline bool writes_tag() {
  return threadIdx.x % THREADS_PER_TAG == 0 && threadIdx.x < TAGS_PER_BLOCK * THREADS_PER_TAG && own_tag() < TAGS;
}

// The first warp of a sequence's first block does what is left after the last step.
__device__ inline bool in_first_warp() { return own_rank() == 0 && threadIdx.x < WARP; }

// This finds the block's sequence in the arrays that hold the whole batch.
struct Sequence {
  int batch;

  // Returns the sequence's offset in an array of (time, batch).
  __device__ Index row(int time) const { return Index(time) * batch + own_sequence(); }
  // Returns the offset of the thread's own tag in an array of (time, batch, TAGS).
  __device__ Index mine(int time) const { return row(time) * TAGS + min(own_tag(), TAGS - 1); }
};

// These are the scores between a thread's own tag and its terms' tags. If ON_CHIP, the first
// IN_REGISTERS are in registers and the rest in shared memory. Otherwise they are read at every step.
struct Transitions {
  struct alignas(16) Four : Array<Real, 4> {};
  const Real* matrix;
  int pitch;
  Real in_registers[ON_CHIP ? IN_REGISTERS : 1];

  __device__ static Four& in_shared(int term) {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<Four*>(memory)[(term - IN_REGISTERS) / 4 * THREADS + threadIdx.x];
  }

  // The score between two tags is all[own * own_pitch + other * other_pitch].
  __device__ Transitions(const Real* all, int own_pitch, int other_pitch)
      : matrix(all + min(own_tag(), TAGS - 1) * own_pitch), pitch(other_pitch) {
    if constexpr (ON_CHIP) {
      repeat<IN_REGISTERS>([&](int term) { in_registers[term] = fetch(term); });
#pragma unroll 4
      for (int term = IN_REGISTERS; term < TERMS; term += 4)
        in_shared(term) = {tabulate<4>([&](int e) { return fetch(term + e); })};
    }
  }

  __device__ Real fetch(int term) const {
    return other_tag(term) < TAGS ? matrix[other_tag(term) * pitch] : impossible();
  }

  // Calls visit(other tag, score, term) for each of this thread's terms.
  template <class F>
  __device__ void each(F visit) const {
    if constexpr (ON_CHIP) {
      // Without this, the compiler keeps one pass's sums for the next pass, and spills registers.
      if (TERMS > 48) __syncwarp();
      repeat<IN_REGISTERS>([&](int term) { visit(other_tag(term), in_registers[term], term); });
#pragma unroll 4
      for (int term = IN_REGISTERS; term < TERMS; term += 4) {
        const Four scores = in_shared(term);
        repeat<4>([&](int e) { visit(other_tag(term) + e, scores[e], term + e); });
      }
    } else {
#pragma unroll 8
      for (int term = 0; term < TERMS; ++term) visit(other_tag(term), fetch(term), term);
    }
  }
};

// Even and odd steps each have a vector in shared memory, so that a step needs only one barrier.
struct alignas(16) Vectors {
  Real of_step[2][PADDED_TAGS];

  __device__ Real* operator[](int time) { return of_step[time & 1]; }
  __device__ void pad(Real value) {
    for (int i = TAGS + threadIdx.x; i < PADDED_TAGS; i += blockDim.x) of_step[0][i] = of_step[1][i] = value;
  }
};

// This is the barrier between two steps. When all_gather returns, the block has the whole of the one
// or two vectors that it was given. In a cluster, each block sends its own tags to all the others.
struct StepBarrier {
#if CLUSTER > 1
  ByteCounter* counter;
  int turn = 0;

  // The vectors must be padded by now, or the padding could overwrite what another block sends.
  __device__ StepBarrier() {
    __shared__ ByteCounter counters[2];
    counter = counters;
    if (threadIdx.x == 0) {
      open_counter(&counter[0]);
      open_counter(&counter[1]);
    }
    __syncthreads();
    cluster_arrive();
    cluster_wait();
  }

  __device__ void all_gather(Real* one, Real* other = nullptr) {
    constexpr int WORDS = TAGS_PER_BLOCK * sizeof(Real) / 16;  // A block owns this many words of a vector.
    constexpr int SENT = WORDS * (CLUSTER - 1);                // It sends this many, and receives as many.
    const int count = other ? 2 * SENT : SENT;
    __syncthreads();
    if (threadIdx.x == 0) expect_bytes(&counter[turn % 2], 16 * count);
    for (int i = threadIdx.x; i < count; i += THREADS) {
      uint4* const word = reinterpret_cast<uint4*>(i < SENT ? one : other) + own_rank() * WORDS + i % WORDS;
      send(word, *word, &counter[turn % 2], (own_rank() + 1 + i % SENT / WORDS) % CLUSTER);
    }
    await_bytes(&counter[turn % 2], turn / 2);
    ++turn;
  }
#else
  __device__ void all_gather(Real*, Real* = nullptr) { __syncthreads(); }
#endif
};

// Combines value_of(tag) over all tags. Every warp does this for itself, which needs no barrier.
template <class Combine, class F>
__device__ Real over_tags(F value_of) {
  Real value = Combine::identity;
  for (int tag = threadIdx.x % WARP; tag < TAGS; tag += WARP) value = Combine{}(value, value_of(tag));
  return warp_reduce<WARP>(value, Combine{});
}

// Returns what a step subtracts from the scores: their largest. That keeps them near zero, where they
// lose no digits as the sequence grows. The caller adds up these shifts in a double.
__device__ inline Real shift_of(const Real* scores) {
  const Real largest = over_tags<Max>([&](int tag) { return scores[tag]; });
  return largest > LOWEST ? largest : 0;
}

// Returns the sequence's length, or -1 if that is out of range.
__device__ inline int checked_length(const int* lengths, int longest) {
  const int length = lengths ? lengths[own_sequence()] : longest;
  return length < 0 || length > longest ? -1 : length;
}
