// CUDA C++ as a host compiler can read it. Put before every kernel that the emulator runs.
// It includes no system header, because compiling is most of what emulation costs.
#pragma once
#define GPUKIT_EMULATOR
// The compiler ignores these attributes. A Module finds its kernels and variables by them.
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __constant__ __attribute__((constant))
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ thread_local  // each block that is running has an OS thread of its own

using size_t = decltype(sizeof 0);
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
constexpr int warpSize = 32;

namespace emulator {
struct Thread { dim3 thread, block, block_size, grid_size; };
const Thread& self();
void wait_while(const unsigned& word, unsigned value);
void before_load();
void sync_block();
void sync_warp();
const unsigned long long* exchange(unsigned long long mine);
unsigned ballot(bool mine);
int lane();
void* dynamic_shared();
void* in_block(void* mine, int rank);
void cluster_arrive();
void cluster_wait();
void start_copy(void* to, const void* from);
void commit_copies();
void finish_copies(unsigned pending);
}  // namespace emulator

#ifndef GPUKIT_EMULATOR_RUNTIME
#define threadIdx emulator::self().thread
#define blockIdx emulator::self().block
#define blockDim emulator::self().block_size
#define gridDim emulator::self().grid_size

#define GPUKIT_VECTORS(name, V)                                               \
  struct alignas(2 * sizeof(V)) name##2 { V x, y; };                          \
  struct name##3 { V x, y, z; };                                              \
  struct alignas(16) name##4 { V x, y, z, w; };                               \
  inline name##2 make_##name##2(V x, V y) { return {x, y}; }                  \
  inline name##4 make_##name##4(V x, V y, V z, V w) { return {x, y, z, w}; }
GPUKIT_VECTORS(float, float) GPUKIT_VECTORS(double, double) GPUKIT_VECTORS(int, int) GPUKIT_VECTORS(uint, unsigned)

#ifndef GPUKIT_STANDARD
#define memcpy __builtin_memcpy
extern "C" int printf(const char*, ...);
#define GPUKIT_MATH1(name)                                           \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }
#define GPUKIT_MATH2(name)                                                       \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
GPUKIT_MATH1(exp) GPUKIT_MATH1(exp2) GPUKIT_MATH1(expm1) GPUKIT_MATH1(log) GPUKIT_MATH1(log2) GPUKIT_MATH1(log1p)
GPUKIT_MATH1(sqrt) GPUKIT_MATH1(fabs) GPUKIT_MATH1(sin) GPUKIT_MATH1(cos) GPUKIT_MATH1(tanh) GPUKIT_MATH1(erf)
GPUKIT_MATH1(floor) GPUKIT_MATH1(ceil) GPUKIT_MATH1(rint)
GPUKIT_MATH2(fmax) GPUKIT_MATH2(fmin) GPUKIT_MATH2(pow) GPUKIT_MATH2(copysign)
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else  // the C library keeps these names for itself
#define __expf gpukit_expf
#define __logf gpukit_logf
#endif
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __fdividef(float a, float b) { return a / b; }
template <class A, class B> auto min(A a, B b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) { return a < b ? b : a; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
template <class V> V __ldg(const V* from) { return *from; }

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(unsigned = 0) { emulator::sync_warp(); }
inline void __threadfence() {}
inline unsigned __ballot_sync(unsigned, bool mine) { return emulator::ballot(mine); }
inline bool __any_sync(unsigned, bool mine) { return emulator::ballot(mine); }
inline bool __all_sync(unsigned, bool mine) { return !emulator::ballot(!mine); }

template <class V>
V __shfl_sync(unsigned, V value, int source, int width = 32) {
  unsigned long long bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = emulator::exchange(bits)[(emulator::lane() & -width) + (source & (width - 1))];
  memcpy(&value, &bits, sizeof value);
  return value;
}
template <class V>
V __shfl_xor_sync(unsigned mask, V value, int distance, int width = 32) {
  return __shfl_sync(mask, value, emulator::lane() ^ distance, width);
}
template <class V>
V __shfl_down_sync(unsigned mask, V value, int distance, int width = 32) {
  const int me = emulator::lane() % width;
  return __shfl_sync(mask, value, me + distance < width ? me + distance : me, width);
}
template <class V>
V __shfl_up_sync(unsigned mask, V value, int distance, int width = 32) {
  const int me = emulator::lane() % width;
  return __shfl_sync(mask, value, me >= distance ? me - distance : me, width);
}

// Only one thread runs at any moment, so an update is atomic if the runtime cannot switch threads in it.
#define GPUKIT_UNINTERRUPTED __attribute__((no_sanitize("thread")))
#define GPUKIT_ATOMIC(name, updated)                                       \
  template <class V, class W> GPUKIT_UNINTERRUPTED V name(V* at, W given) { \
    emulator::before_load();                                               \
    const V old = *at, value = given;                                      \
    *at = updated;                                                         \
    return old;                                                            \
  }
GPUKIT_ATOMIC(atomicExch, value)
GPUKIT_ATOMIC(atomicAdd, old + value)
GPUKIT_ATOMIC(atomicSub, old - value)
GPUKIT_ATOMIC(atomicMax, old < value ? value : old)
GPUKIT_ATOMIC(atomicMin, value < old ? value : old)
GPUKIT_ATOMIC(atomicAnd, old & value)
GPUKIT_ATOMIC(atomicOr, old | value)
GPUKIT_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
template <class V, class W> GPUKIT_UNINTERRUPTED V atomicCAS(V* at, W expected, W value) {
  emulator::before_load();
  const V old = *at;
  if (old == V(expected)) *at = value;
  return old;
}

// The names of kernels/common/ptx.cuh.
inline float half_to_float(unsigned short bits) {
  const unsigned magnitude = (bits & 0x7fff) << 13;
  const float value = magnitude >= 0x7c00 << 13 ? __uint_as_float(magnitude | 0x7f800000)
                                                : __uint_as_float(magnitude) * 0x1p112f;
  return bits & 0x8000 ? -value : value;
}
inline unsigned short float_to_half(float value) {
  const unsigned word = __float_as_uint(value), sign = word >> 16 & 0x8000, magnitude = word & 0x7fffffff;
  if (value != value) return 0x7fff;
  if (fabsf(value) >= 65520) return sign | 0x7c00;
  if (fabsf(value) < 0x1p-14f) return sign | unsigned(rintf(fabsf(value) * 0x1p24f));
  return sign | (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
}
inline unsigned short float_to_bfloat(float value) {
  const unsigned word = __float_as_uint(value);
  return value != value ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
}
inline unsigned floats_to_halves(float a, float b) { return float_to_half(a) | unsigned(float_to_half(b)) << 16; }
inline unsigned floats_to_bfloats(float a, float b) { return float_to_bfloat(a) | unsigned(float_to_bfloat(b)) << 16; }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
template <class V> V max_or_nan(V a, V b) { return a > b || a != a ? a : b; }
inline void prefetch(const void*) {}
inline void prefetch_run(const void* start, int bytes) {  // Reading its ends shows a stray run.
  if (bytes > 0) (void)(((const volatile char*)start)[0] + ((const volatile char*)start)[bytes - 1]);
}
inline void await_earlier_launch() {}
inline void forget(unsigned&) {}
template <class V> V in_register(V value) { return value; }
template <class V> void store_whole(V* to, V value) { *to = value; }
inline void copy_async(void* to, const void* from) { *(uint4*)to = *(const uint4*)from, emulator::start_copy(to, from); }
inline void copy_async_if(bool wanted, void* to, const void* from) { if (wanted) copy_async(to, from); }
template <int PENDING> void await_copies() { emulator::finish_copies(PENDING); }
inline void store_visibly(uint4* to, uint4 value) { *to = value; }
inline uint4 load_afresh(const uint4* from) { return *from; }
inline void idle_while(const uint4* at, uint4 seen) { emulator::wait_while(at->x, seen.x); }
template <bool BFLOAT>
void multiply_add(float (&sums)[4], uint4 a, uint2 b) {
  const unsigned words[6] = {a.x, a.z, a.y, a.w, b.x, b.y};
  float mine[12];
  for (int i = 0; i < 12; ++i) {
    const unsigned short bits = words[i / 2] >> i % 2 * 16;
    mine[i] = BFLOAT ? __uint_as_float(unsigned(bits) << 16) : half_to_float(bits);
  }
  const auto lanes = emulator::exchange((unsigned long long)mine);
  const int lane = emulator::lane();
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k)
      sums[i] += ((float*)lanes[lane / 4 * 4 + k / 4])[i / 2 * 4 + k % 4] * ((float*)lanes[(lane % 4 * 2 + i % 2) * 4 + k / 4])[8 + k % 4];
  emulator::sync_warp();
}
using emulator::commit_copies;
using emulator::cluster_arrive;
using emulator::cluster_wait;

struct ByteCounter {
  static constexpr int UNARMED = 1 << 24;
  unsigned phase;
  int owed;
  GPUKIT_UNINTERRUPTED void add(int bytes) { if (!(owed += bytes)) phase ^= 1, owed = UNARMED; }
};
inline void open_counter(ByteCounter* counter) { *counter = {0, ByteCounter::UNARMED}; }
inline void expect_bytes(ByteCounter* counter, int bytes) { counter->add(bytes - ByteCounter::UNARMED); }
inline void await_bytes(ByteCounter* counter, unsigned phase) { emulator::wait_while(counter->phase, phase % 2); }
struct ArrivalCounter { unsigned phase, expected, arrived; };
inline void open_counter(ArrivalCounter* counter, unsigned arrivals) { *counter = {0, arrivals, 0}; }
GPUKIT_UNINTERRUPTED inline void count_arrival(ArrivalCounter* counter) {
  if (++counter->arrived == counter->expected) counter->phase ^= 1, counter->arrived = 0;
}
inline void await_arrivals(ArrivalCounter* counter, unsigned phase) { emulator::wait_while(counter->phase, phase % 2); }
template <class Word>
void send(Word* slot, Word word, ByteCounter* counter, int rank) {
  *static_cast<Word*>(emulator::in_block(slot, rank)) = word;
  static_cast<ByteCounter*>(emulator::in_block(counter, rank))->add(-int(sizeof word));
}

// Unpacks a parameter block, laid out as on a GPU, into a call of the kernel.
namespace emulator {
template <class V>
V take(const char* block, size_t& offset) {
  V value;
  offset = (offset + alignof(V) - 1) / alignof(V) * alignof(V) + sizeof(V);
  memcpy(&value, block + offset - sizeof(V), sizeof(V));
  return value;
}
template <class... P>
void call(void (*kernel)(P...), const char* block) {
  struct InOrder { InOrder(void (*kernel)(P...), P... values) { kernel(values...); } };
  size_t offset = 0;
  InOrder{kernel, take<P>(block, offset)...};  // braces fix the order of evaluation
}
}  // namespace emulator

#define GPUKIT_ENTRY(...)                                                                   \
  static thread_local char gpukit_anchor;                                                   \
  extern "C" __attribute__((visibility("default"))) char* gpukit_entry(const char* block) { \
    if (block) emulator::call(&__VA_ARGS__, block);                                         \
    return &gpukit_anchor;                                                                  \
  }
#endif
