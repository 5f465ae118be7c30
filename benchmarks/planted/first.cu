// Kernels for causes.py, on which the rules were worked out. With PLANTED, each has one fault, and otherwise
// does the same work. All take blocks of 256 threads.

__device__ int thread() { return blockIdx.x * 256 + threadIdx.x; }

// A thread adds up 32 of its block's numbers: adjacent ones, or every 256th.
__global__ void uncoalesced(const float* x, float* y, int n) {
  const float* mine = x + blockIdx.x * 8192 + threadIdx.x * (PLANTED ? 32 : 1);
  float sum = 0;
  for (int i = 0; i < 32; ++i) sum += mine[i * (PLANTED ? 1 : 256)];
  y[thread()] = sum;
}

// Transposes tiles of 32 by 32. Without padding, a tile's column lies in one bank.
__global__ void conflicts(const float* x, float* y, int n) {
  __shared__ float tile[32][PLANTED ? 32 : 33];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first = blockIdx.x * 1024;
  for (int i = 0; i < 32; i += 8) tile[warp + i][lane] = x[first + (warp + i) * 32 + lane];
  __syncthreads();
  for (int i = 0; i < 32; i += 8) y[first + (warp + i) * 32 + lane] = tile[lane][warp + i];
}

// Here the fault is in the launch.
__global__ void few_blocks(const float* x, float* y, int n) {
  for (int i = thread(); i < n; i += gridDim.x * 256) y[i] = 2 * x[i];
}

// The sums and differences of an array's halves: in one sweep, or in a sweep for each.
__global__ void second_read(const float* x, float* y, int n) {
  const int half = n / 2, i = thread() % half;
  const float a = x[i], b = x[i + half];
  if (!PLANTED || thread() < half) y[i] = a + b;
  if (!PLANTED || thread() >= half) y[i + half] = a - b;
}

// Two loops, of which a thread takes one: by its lane, or by its warp.
__global__ void divergent(const float* x, float* y, int n) {
  float value = x[thread()];
  if (threadIdx.x / (PLANTED ? 1 : 32) % 2) {
    for (int i = 0; i < 256; ++i) value = value * 0.5f + 1;
  } else {
    for (int i = 0; i < 256; ++i) value = value * 0.25f * value;
  }
  y[thread()] = value;
}

// Partial sums, in 32 places or in 65,536.
__global__ void atomics(const float* x, float* y, int n) {
  atomicAdd(y + thread() % (PLANTED ? 32 : 65536), x[thread()]);
}

// A thread writes 32 numbers: adjacent ones, or every 256th.
__global__ void scattered_stores(const float* x, float* y, int n) {
  float* mine = y + blockIdx.x * 8192 + threadIdx.x * (PLANTED ? 32 : 1);
  const float value = x[thread()];
  for (int i = 0; i < 32; ++i) mine[i * (PLANTED ? 1 : 256)] = value + i;
}

// A copy, of one byte or of sixteen to a thread.
__global__ void narrow(const float* x, float* y, int n) {
  if (PLANTED) ((char*)y)[thread()] = ((const char*)x)[thread()];
  else ((uint4*)y)[thread()] = ((const uint4*)x)[thread()];
}

// A sum that has one load in flight for each thread, or eight.
__global__ void rolled(const float* x, float* y, int n) {
  constexpr int AT_ONCE = PLANTED ? 1 : 8;
  const int threads = gridDim.x * 256;
  float sum = 0;
  for (int first = thread(); first < n; first += 8 * threads) {
#pragma unroll(AT_ONCE)
    for (int i = 0; i < 8; ++i) sum += x[first + i * threads];
  }
  y[thread()] = sum;
}

// A branch that is never taken needs so many registers that a multiprocessor holds one block.
__global__ void registers(const float* x, float* y, int n) {
  if (PLANTED && n < 0) {
    float kept[160];
#pragma unroll
    for (int i = 0; i < 160; ++i) kept[i] = ((const volatile float*)x)[i];
#pragma unroll
    for (int i = 0; i < 160; ++i) ((volatile float*)y)[i] = kept[159 - i];
  }
  y[thread()] = 2 * x[thread()];
}

// Here the fault is in the launch, which asks for shared memory or for one block too many.
__global__ void doubled(const float* x, float* y, int n) { y[thread()] = 2 * x[thread()]; }

// The blocks share a fixed number of steps, each of which waits for the one before.
__global__ void chain(const float* x, float* y, int n) {
  float value = x[thread()];
  for (int i = 0; i < n / gridDim.x; ++i) value = __shfl_xor_sync(~0u, value, 1) * 0.5f + 1;
  y[thread()] = value;
}

// Every block takes as many steps, or one in 512 takes half of them all.
__global__ void uneven(const float* x, float* y, int n) {
  const int steps = !PLANTED ? 1024 : blockIdx.x % 512 == 0 ? 512 * 512 : 512;
  float value = x[thread()];
  for (int i = 0; i < steps; ++i) value = value * 0.5f + 1;
  y[thread()] = value;
}

// The constants lack their f.
__global__ void widened(const float* x, float* y, int n) {
  float value = x[thread()];
  for (int i = 0; i < 16; ++i) value = PLANTED ? value * 0.9 + 0.1 : value * 0.9f + 0.1f;
  y[thread()] = value;
}

// A block's sum: by an atomic for each thread, or by shuffles and an atomic for each warp.
__global__ void shared_atomics(const float* x, float* y, int n) {
  __shared__ float total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  float value = x[thread()];
  if (!PLANTED)
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  if (PLANTED || threadIdx.x % 32 == 0) atomicAdd(&total, value);
  __syncthreads();
  if (threadIdx.x == 0) y[blockIdx.x] = total;
}

// Remainders by a number that the compiler knows, or by one that it does not.
__global__ void remainders(const float* x, float* y, int n) {
  unsigned bits = __float_as_uint(x[thread()]);
  for (int i = 0; i < 24; ++i) bits = bits * 2654435761u % (PLANTED ? unsigned(n) + i : 1u << 26) + i;
  y[thread()] = bits;
}

// The warps take turns at a long step. With a barrier after each, the others wait.
__global__ void barriers(const float* x, float* y, int n) {
  float value = x[thread()];
  for (int turn = 0; turn < 8; ++turn) {
    if (threadIdx.x / 32 == turn)
      for (int i = 0; i < 64; ++i) value = __shfl_xor_sync(~0u, value, 1) * 0.5f + 1;
    if (PLANTED) __syncthreads();
  }
  y[thread()] = value;
}
