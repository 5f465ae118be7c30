// This file has all of the project's inline PTX, each instruction behind a plain name.
// The emulator defines the same names for the CPU, so no other file knows where it runs.
#pragma once
#ifndef GPUKIT_EMULATOR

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

// These make two conversions in one instruction. `low` lands in the low 16 bits.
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

// Returns 2^x from the special-function unit: within 2 ulp, and zero in place of a subnormal.
__device__ inline float fast_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Unlike fmax, this returns NaN if either number is NaN.
template <class Number>
__device__ Number max_or_nan(Number a, Number b) { return a > b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
__device__ inline float max_or_nan(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}
#endif

// Emits nothing, but the compiler forgets what it derived from `word`.
__device__ inline void forget(unsigned& word) { asm volatile("" : "+r"(word)); }

// Starts bringing an address into the L2 cache, and does not wait.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

#if __CUDA_ARCH__ >= 900
// Does the same for a whole run of bytes, but for its ends beyond a boundary of 16.
__device__ inline void prefetch_run(const void* start, int bytes) {
  const int skipped = -(unsigned long long)start & 15;
  const int whole = (bytes - skipped) & -16;
  if (whole > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((const char*)start + skipped), "r"(whole));
}

// A launch may start while the one before it is still ending. It calls this before it touches memory.
__device__ inline void await_earlier_launch() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
__device__ inline void prefetch_run(const void*, int) {}
__device__ inline void await_earlier_launch() {}
#endif

__device__ inline unsigned long long nanoseconds() {
  unsigned long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Makes exactly one store. Left to itself, the compiler sometimes splits it, at up to twice the time.
__device__ inline void store_whole(uint4* to, uint4 v) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}
__device__ inline void store_whole(uint2* to, uint2 v) {
  asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(to), "r"(v.x), "r"(v.y));
}
template <class Word>
__device__ void store_whole(Word* to, Word word) { *to = word; }

__device__ inline unsigned shared_address(const void* variable) { return __cvta_generic_to_shared(variable); }

// These return their argument, by way of a shuffle that the whole warp makes. The assembler cannot see
// through that, so it keeps the value in a register instead of working it out again inside a loop.
// A pointer must be to shared memory.
template <class Number>
__device__ Number in_register(Number number) { return __shfl_xor_sync(0xffffffff, number, 0); }
template <class Value>
__device__ Value* in_register(Value* shared) { return static_cast<Value*>(__cvta_shared_to_generic(in_register(shared_address(shared)))); }

// These copy 16 bytes into shared memory, need no register, and do not wait. A thread commits
// those that it has started as a batch, and awaits all but its PENDING latest batches.
#if __CUDA_ARCH__ >= 800
__device__ inline void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}
// Behind an `if`, the compiler would work out both addresses afresh for each copy.
__device__ inline void copy_async_if(bool wanted, void* to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }"
               ::"r"(shared_address(to)), "l"(from), "r"(unsigned(wanted)) : "memory");
}
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
__device__ void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
#else
__device__ inline void copy_async(void* to, const void* from) { *(uint4*)to = __ldg((const uint4*)from); }
__device__ inline void commit_copies() {}
template <int PENDING>
__device__ void await_copies() {}
#endif

// These pass 16 bytes from one block to another while both run. The bytes move whole, and through L2.
__device__ inline void store_visibly(uint4* to, uint4 v) {
  asm volatile("{ .reg .b64 low, high; .reg .b128 all; mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4};"
               "  mov.b128 all, {low, high}; st.relaxed.gpu.global.b128 [%0], all; }"
               ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));
}
__device__ inline uint4 load_afresh(const uint4* from) {
  uint4 v;
  asm volatile("{ .reg .b64 low, high; .reg .b128 all; ld.relaxed.gpu.global.b128 all, [%4];"
               "  mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
  return v;
}
// Emits nothing. The emulator runs other threads until the word has changed.
__device__ inline void idle_while(const uint4*, uint4) {}

#if __CUDA_ARCH__ >= 800
// On the tensor cores, a warp adds a product of halves, 16 by 16 times 16 by 8, to `sums`. Lane 4g + t has
// four columns of rows g (x, z) and g + 8 (y, w) of `a`, and those rows of column g of `b`.
// It gets columns 2t and 2t + 1 of row g, and then of row g + 8.
template <bool BFLOAT>
__device__ void multiply_add(float (&sums)[4], uint4 a, uint2 b) {
#define MMA(type)                                                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};" : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                         \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))
  if constexpr (BFLOAT) MMA("bf16");
  else MMA("f16");
#undef MMA
}
#endif

#if __CUDA_ARCH__ >= 900
// A cluster's barrier comes in two halves, so that work can be done in between. It orders nothing
// but the opening of counters.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// This is an mbarrier. It counts the bytes that other blocks send to this block's shared memory,
// and goes to its next phase when all that were expected have come.
struct ByteCounter { unsigned long long state; };

__device__ inline unsigned address_in_block(const void* variable, int rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(variable)), "r"(rank));
  return address;
}

__device__ inline void open_counter(ByteCounter* counter) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_address(counter)) : "memory");
}

__device__ inline void expect_bytes(ByteCounter* counter, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(counter)), "r"(bytes) : "memory");
}

__device__ inline void await_bytes(ByteCounter* counter, unsigned phase) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               "  @!done bra again; }" ::"r"(shared_address(counter)), "r"(phase % 2) : "memory");
}

// This is an mbarrier too. It counts arrivals within a block, and whoever awaits them sees what
// was written before each.
struct ArrivalCounter { unsigned long long state; };

__device__ inline void open_counter(ArrivalCounter* counter, unsigned arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(counter)), "r"(arrivals) : "memory");
}

__device__ inline void count_arrival(ArrivalCounter* counter) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(counter)) : "memory");
}

__device__ inline void await_arrivals(ArrivalCounter* counter, unsigned phase) {
  await_bytes(reinterpret_cast<ByteCounter*>(counter), phase);
}

// Writes block `rank`'s copy of the shared variable `slot`, and tells its copy of `counter`.
__device__ inline void send(unsigned* slot, unsigned word, ByteCounter* counter, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(address_in_block(slot, rank)), "r"(word), "r"(address_in_block(counter, rank)) : "memory");
}
__device__ inline void send(uint2* slot, uint2 v, ByteCounter* counter, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.u32 [%0], {%1, %2}, [%3];"
               ::"r"(address_in_block(slot, rank)), "r"(v.x), "r"(v.y), "r"(address_in_block(counter, rank)) : "memory");
}
__device__ inline void send(uint4* slot, uint4 v, ByteCounter* counter, int rank) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.u32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(address_in_block(slot, rank)), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w),
               "r"(address_in_block(counter, rank)) : "memory");
}
#endif

#endif
