// y = x * x + 1, two ways. Put your own kernel here, as it was and as you changed it.

// Each thread takes a run of adjacent elements, so neighbouring threads read far apart.
extern "C" __global__ void before(const float* x, float* y, int n) {
  const int threads = gridDim.x * blockDim.x, each = (n + threads - 1) / threads;
  const int first = (blockIdx.x * blockDim.x + threadIdx.x) * each;
  for (int i = first; i < min(first + each, n); ++i) y[i] = x[i] * x[i] + 1;
}

// Neighbouring threads take neighbouring elements, so a warp's reads coalesce.
extern "C" __global__ void after(const float* x, float* y, int n) {
  const int threads = gridDim.x * blockDim.x;
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += threads) y[i] = x[i] * x[i] + 1;
}
