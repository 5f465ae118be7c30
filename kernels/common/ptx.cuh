// All of the project's inline PTX, each instruction behind a plain name.
// The emulator defines the same names for the CPU, so no other file knows where it runs.
#pragma once
#ifndef GPUKIT_EMULATOR
#ifndef HINT
#define HINT 1
#endif

__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned short float_to_bfloat(float value) {
#if __CUDA_ARCH__ >= 800
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const unsigned word = __float_as_uint(value);
  return value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
}

// Two conversions in one instruction; `low` lands in the low 16 bits.
__device__ inline unsigned floats_to_halves(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return float_to_half(low) | unsigned(float_to_half(high)) << 16;
#endif
}

__device__ inline unsigned floats_to_bfloats(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return float_to_bfloat(low) | unsigned(float_to_bfloat(high)) << 16;
#endif
}

// 2^x from the special-function unit: within 2 ulp, and zero in place of a subnormal.
__device__ inline float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Emits nothing, but the compiler forgets what it derived from `word`.
__device__ inline void forget(unsigned& word) { asm volatile("" : "+r"(word)); }

// Reads 16 bytes that will not be wanted again, leaving the L1 cache to data that will.
__device__ inline uint4 load_once(const uint4* from) {
#if HINT == 0
  return *from;
#else
  uint4 v;
#if HINT == 1
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
#else
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
#endif
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(from));
  return v;
#endif
}

__device__ inline unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

#if __CUDA_ARCH__ >= 900
// A cluster's barrier comes in two halves, so that work can be done in between.
// `cluster_arrive` also publishes this thread's writes; `cluster_check_in` does not.
__device__ inline void cluster_check_in() { asm volatile("barrier.cluster.arrive.relaxed;"); }
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// The address of the same shared variable in another block of the cluster.
template <class Value>
__device__ Value* in_block(Value* mine, int rank) {
  Value* theirs;
  asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(mine), "r"(rank));
  return theirs;
}
#endif

#endif
