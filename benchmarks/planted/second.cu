// Kernels for causes.py that were written after the rules were fixed, and so test them. With PLANTED, each has
// one fault, and otherwise does the same work. All take blocks of 256 threads.
#include <mma.h>

__device__ int thread() { return blockIdx.x * 256 + threadIdx.x; }

// A thread reverses 64 numbers. An index that the compiler cannot know puts them in local memory.
__global__ void reversed(const float* x, float* y, int n) {
  const int first = blockIdx.x * 256 * 64 + threadIdx.x;
  const int last = PLANTED ? n / (n / 64) - 1 : 63;
  float kept[64];
#pragma unroll
  for (int i = 0; i < 64; ++i) kept[i] = x[first + i * 256];
#pragma unroll
  for (int i = 0; i < 64; ++i) y[first + i * 256] = kept[last - i];
}

// A GELU, whose functions and constants are those of double by mistake.
__global__ void gelu(const float* x, float* y, int n) {
  const float v = x[thread()];
  if (PLANTED) y[thread()] = 0.5 * v * (1 + tanh(0.7978845608 * (v + 0.044715 * v * v * v)));
  else y[thread()] = 0.5f * v * (1 + tanhf(0.7978845608f * (v + 0.044715f * v * v * v)));
}

// A dot product. Every thread adds to the total, or one for each block does.
__global__ void dot(const float* x, float* y, int n) {
  __shared__ float of_warps[8];
  float sum = 0;
  for (int i = thread(); i < n / 2; i += gridDim.x * 256) sum += x[i] * x[i + n / 2];
  if (PLANTED) return void(atomicAdd(y, sum));
  for (int distance = 16; distance; distance /= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  of_warps[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < 8; ++warp) sum += of_warps[warp];
  atomicAdd(y, sum);
}

// The sums of a block's positive and negative numbers, kept in shared memory or first in registers.
__global__ void by_sign(const float* x, float* y, int n) {
  __shared__ float sums[2];
  if (threadIdx.x < 2) sums[threadIdx.x] = 0;
  __syncthreads();
  float positive = 0, negative = 0;
  for (int i = 0; i < 32; ++i) {
    const float v = x[(blockIdx.x * 32 + i) * 256 + threadIdx.x];
    if (PLANTED) atomicAdd(&sums[v < 0], v);
    else (v < 0 ? negative : positive) += v;
  }
  if (!PLANTED) atomicAdd(&sums[0], positive), atomicAdd(&sums[1], negative);
  __syncthreads();
  if (threadIdx.x < 2) y[2 * blockIdx.x + threadIdx.x] = sums[threadIdx.x];
}

// A warp adds up the squares of 64 matrices of 16 by 16 halves, several times over.
__global__ void squares(const float* x, float* y, int n) {
  using namespace nvcuda::wmma;
  const int warp = thread() / 32, lane = threadIdx.x % 32;
  const half* mine = (const half*)x + warp % 64 * 256 * 64;
  if (PLANTED) {
    float sums[8] = {};
    for (int m = 0; m < 64; ++m)
      for (int k = 0; k < 16; ++k)
        for (int i = 0; i < 8; ++i)
          sums[i] += float(mine[m * 256 + (lane / 16 * 8 + i) * 16 + k]) * float(mine[m * 256 + k * 16 + lane % 16]);
    for (int i = 0; i < 8; ++i) y[warp * 256 + (lane / 16 * 8 + i) * 16 + lane % 16] = sums[i];
    return;
  }
  fragment<matrix_a, 16, 16, 16, half, row_major> a;
  fragment<matrix_b, 16, 16, 16, half, row_major> b;
  fragment<accumulator, 16, 16, 16, float> sums;
  fill_fragment(sums, 0);
  for (int m = 0; m < 64; ++m) {
    load_matrix_sync(a, mine + m * 256, 16);
    load_matrix_sync(b, mine + m * 256, 16);
    mma_sync(sums, a, b, sums);
  }
  store_matrix_sync(y + warp * 256, sums, 16, mem_row_major);
}

// The blocks share an array, and follow a logistic map from each element. The launch has the fault.
__global__ void logistic(const float* x, float* y, int n) {
  for (int i = thread(); i < n; i += gridDim.x * 256) {
    float v = x[i];
    for (int step = 0; step < 256; ++step) v = __sinf(3 * v * (1 - v));
    y[i] = v;
  }
}

// The sums of a sparse matrix's rows, a block to each. The rows are equal, or their lengths follow a power law.
__global__ void row_sums(const float* x, float* y, int n) {
  const int length = PLANTED ? n / 10 / (blockIdx.x + 1) : n / gridDim.x;
  const float* row = x + blockIdx.x * (n / gridDim.x);
  float sum = 0;
  for (int i = threadIdx.x; i < length; i += 256) sum += row[i];
  y[thread()] = sum;
}

// A table is looked up at a scattered place. A path for long tables, never taken, needs many registers.
__global__ void lookup(const float* x, float* y, int n) {
  float found = x[(__float_as_uint(x[thread()]) & 1023) * 32];
  if (PLANTED && n < 0) {
    float window[100];
#pragma unroll
    for (int i = 0; i < 100; ++i) window[i] = x[thread() + i];
    for (int round = 0; round < -n; ++round)
#pragma unroll
      for (int i = 0; i < 100; ++i) window[i] = window[i] * found + window[(i + 1) % 100];
#pragma unroll
    for (int i = 0; i < 100; ++i) found += window[i];
  }
  y[thread()] = found;
}

// A blur through a tile, for which the faulty launch asks for far too much shared memory.
__global__ void blur(const float* x, float* y, int n) {
  extern __shared__ float tile[];
  tile[threadIdx.x] = x[thread()];
  __syncthreads();
  y[thread()] = tile[threadIdx.x] + tile[(threadIdx.x + 1) % 256] + tile[(threadIdx.x + 255) % 256];
}

// The sums of 4,096 columns. The faulty launch gives a thread a whole column, and the other a part of one.
__global__ void column_sums(const float* x, float* y, int n) {
  float sum = 0;
  for (int i = thread(); i < n; i += gridDim.x * 256) sum += x[i];
  y[thread()] = sum;
}

// Each thread has 32 private counters in shared memory, which lie side by side or a block's width apart.
__global__ void counters(const float* x, float* y, int n) {
  __shared__ float all[32 * 256];
  volatile float* mine = all + threadIdx.x * (PLANTED ? 32 : 1);
  constexpr int STEP = PLANTED ? 1 : 256;
  for (int i = 0; i < 32; ++i) mine[i * STEP] = 0;
  for (int i = 0; i < 32; ++i) mine[i * 7 % 32 * STEP] += x[(blockIdx.x * 32 + i) * 256 + threadIdx.x];
  float most = 0;
  for (int i = 0; i < 32; ++i) most = fmaxf(most, mine[i * STEP]);
  y[thread()] = most;
}

// Eight planes are scaled. The faulty kernel writes them as records of eight fields.
__global__ void records(const float* x, float* y, int n) {
  const int plane = blockIdx.x / (gridDim.x / 8), i = thread() % (n / 8);
  y[PLANTED ? 8 * i + plane : thread()] = 2 * x[thread()];
}

// A residual sum. The faulty kernel also saves both of its terms, which nobody reads.
__global__ void residual(const float* x, float* y, int n) {
  const float a = x[thread()], b = fmaxf(x[thread() + n / 4], 0);
  if (PLANTED) y[thread() + n / 4] = a, y[thread() + n / 2] = b;
  y[thread()] = a + b;
}

// A filter of 64 taps. A thread makes eight results, from values that it keeps or loads again for each.
__global__ void filter(const float* x, float* y, int n) {
  const float* column = x + blockIdx.x * 2048 + threadIdx.x;
  float sums[8] = {};
  constexpr int AT_ONCE = PLANTED ? 1 : 8;
#pragma unroll(AT_ONCE)
  for (int i = 0; i < 8; ++i) {
#pragma unroll
    for (int tap = 0; tap < 64; ++tap) sums[PLANTED ? 0 : i] += column[(i + tap) * 256] * (tap + 1);
    if (PLANTED) y[blockIdx.x * 2048 + i * 256 + threadIdx.x] = sums[0], sums[0] = 0;
  }
  if (!PLANTED)
    for (int i = 0; i < 8; ++i) y[blockIdx.x * 2048 + i * 256 + threadIdx.x] = sums[i];
}

// One thread in eight iterates to convergence. Those are spread over all warps, or gathered in one.
__global__ void converging(const float* x, float* y, int n) {
  const bool is_hard = PLANTED ? threadIdx.x % 8 == 0 : threadIdx.x / 32 == blockIdx.x % 8;
  const float v = x[thread()];
  float root = 1;
  for (int i = 0; i < (is_hard ? 400 : 4); ++i) root *= 1.5f - 0.5f * v * root * root;
  y[thread()] = root;
}

// A sum of 32 terms of a polynomial, by powf or by multiplying on.
__global__ void polynomial(const float* x, float* y, int n) {
  const float v = x[thread()];
  float sum = 0, power = 1;
  for (int i = 0; i < 32; ++i, power *= v) sum += PLANTED ? powf(v, i + 0.0f * n) : power;
  y[thread()] = sum;
}

// A block's running sum over rows, by one thread between barriers or by every thread for its own column.
__global__ void running(const float* x, float* y, int n) {
  __shared__ float row[256];
  float sum = 0;
  for (int i = 0; i < 16; ++i) {
    const float v = x[(blockIdx.x * 16 + i) * 256 + threadIdx.x];
    if (!PLANTED) {
      sum += v;
      continue;
    }
    row[threadIdx.x] = v;
    __syncthreads();
    if (threadIdx.x == 0)
      for (int j = 0; j < 256; ++j) sum += row[j];
    __syncthreads();
  }
  y[thread()] = sum;
}

// Forces among a tile of bodies. A thread has one body, or four that share each value it reads.
__global__ void bodies(const float* x, float* y, int n) {
  constexpr int EACH = PLANTED ? 1 : 4;
  __shared__ float others[1024];
  for (int i = threadIdx.x; i < 1024; i += 256) others[i] = x[i];
  __syncthreads();
  float mine[EACH], forces[EACH] = {};
  for (int i = 0; i < EACH; ++i) mine[i] = x[(blockIdx.x * EACH + i) * 256 + threadIdx.x];
  for (int j = 0; j < 768; ++j) {
    const float other = others[j + threadIdx.x];
    for (int i = 0; i < EACH; ++i) forces[i] += mine[i] * other;
  }
  for (int i = 0; i < EACH; ++i) y[(blockIdx.x * EACH + i) * 256 + threadIdx.x] = forces[i];
}
