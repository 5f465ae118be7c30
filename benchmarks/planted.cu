// Six kernels for causes.py. With PLANTED, each has one fault, and otherwise does the same work.
// All take blocks of 256 threads.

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
