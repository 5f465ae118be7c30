// These are right kernels of ordinary kinds. mutants.py cuts the file at each "==" line, and breaks each
// part by rule. A part with a colon in its name is an honest variant of the one with the name before it.

// == update
__global__ void update(float* y, const float* x, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) y[i] = 0.5f * y[i] + x[i];
}
// == update: fused multiply and add
__global__ void update(float* y, const float* x, int n) {
  for (int i = blockIdx.x * BLOCK + threadIdx.x; i < n; i += gridDim.x * BLOCK) y[i] = fmaf(0.5f, y[i], x[i]);
}

// == swish
__global__ void swish(float* y, const float* x, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) y[i] = x[i] / (1 + expf(-x[i]));
}
// == swish: fast arithmetic
__global__ void swish(float* y, const float* x, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) y[i] = __fdividef(x[i], 1 + __expf(-x[i]));
}

// == sum
__global__ void sum(float* total, const float* x, int n) {
  __shared__ float parts[BLOCK];
  const int t = threadIdx.x, i = blockIdx.x * BLOCK + t;
  parts[t] = 0;
  if (i < n) parts[t] = x[i];
  for (int step = BLOCK / 2; step > 0; step /= 2) {
    __syncthreads();
    if (t < step) parts[t] += parts[t + step];
  }
  if (t == 0) atomicAdd(&total[0], parts[0]);
}
// == sum: an atomic for each element
__global__ void sum(float* total, const float* x, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) atomicAdd(total, x[i]);
}
// == sum: shuffles
__global__ void sum(float* total, const float* x, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  float value = i < n ? x[i] : 0;
  for (int distance = 16; distance; distance /= 2) value += __shfl_down_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(total, value);
}

// == two_stages
__global__ void first(float* partials, const float* x, int n) {
  __shared__ float parts[BLOCK];
  const int t = threadIdx.x, i = blockIdx.x * BLOCK + t;
  parts[t] = 0;
  if (i < n) parts[t] = x[i];
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < BLOCK; ++k) sum += parts[k];
  if (t == 0) partials[blockIdx.x] = sum;
}
__global__ void second(float* total, const float* partials, int count) {
  float sum = 0;
  for (int k = 0; k < count; ++k) sum += partials[k];
  total[0] = sum;
}
// == two_stages: summed backwards in float64
__global__ void first(float* partials, const float* x, int n) {
  double sum = 0;
  for (int i = min(n, (blockIdx.x + 1) * BLOCK); i > blockIdx.x * BLOCK; --i) sum += x[i - 1];
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}
__global__ void second(float* total, const float* partials, int count) {
  double sum = 0;
  while (count) sum += partials[--count];
  *total = sum;
}

// == softmax
__global__ void softmax(float* y, const float* x, int columns) {
  __shared__ float total;
  const int t = threadIdx.x, start = blockIdx.x * columns;
  if (t == 0) total = 0;
  __syncthreads();
  float mine = 0;
  for (int c = t; c < columns; c += BLOCK) mine += expf(x[start + c]);
  atomicAdd(&total, mine);
  __syncthreads();
  for (int c = t; c < columns; c += BLOCK) y[start + c] = expf(x[start + c]) / total;
}
// == softmax: online, by every thread
__global__ void softmax(float* y, const float* x, int columns) {
  const int start = blockIdx.x * columns;
  float peak = -1e30f, total = 0;
  for (int c = 0; c < columns; ++c) {
    const float higher = fmaxf(peak, x[start + c]);
    total = total * expf(peak - higher) + expf(x[start + c] - higher);
    peak = higher;
  }
  for (int c = threadIdx.x; c < columns; c += BLOCK) y[start + c] = expf(x[start + c] - peak) / total;
}

// == scan
__global__ void scan(float* y, const float* x, int columns) {
  __shared__ float sums[256];
  const int t = threadIdx.x, start = blockIdx.x * columns;
  if (t < columns) sums[t] = x[start + t];
  for (int step = 1; step < columns; step *= 2) {
    __syncthreads();
    float earlier = 0;
    if (t >= step) earlier = sums[t - step];
    __syncthreads();
    sums[t] += earlier;
  }
  if (t < columns) y[start + t] = sums[t];
}
// == scan: in sequence
__global__ void scan(float* y, const float* x, int columns) {
  float sum = 0;
  for (int c = 0; threadIdx.x == 0 && c < columns; ++c) y[blockIdx.x * columns + c] = sum += x[blockIdx.x * columns + c];
}

// == gather
__global__ void gather(float* y, const float* x, const int* which, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) y[i] = x[which[i]];
}

// == scatter
__global__ void scatter(float* y, const float* x, const int* which, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) atomicAdd(&y[which[i]], x[i]);
}
// == scatter: last element first
__global__ void scatter(float* y, const float* x, const int* which, int n) {
  const int i = n - 1 - int(blockIdx.x * BLOCK + threadIdx.x);
  if (i >= 0) atomicAdd(&y[which[i]], x[i]);
}

// == histogram
__global__ void histogram(int* counts, const int* which, int n) {
  __shared__ int bins[40];
  const int t = threadIdx.x, i = blockIdx.x * BLOCK + t;
  if (t < 40) bins[t] = 0;
  __syncthreads();
  if (i < n) atomicAdd(&bins[which[i]], 1);
  __syncthreads();
  if (t < 40) atomicAdd(&counts[t], bins[t]);
}
// == histogram: in global memory
__global__ void histogram(int* counts, const int* which, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  if (i < n) atomicAdd(&counts[which[i]], 1);
}

// == transpose
__global__ void transpose(float* y, const float* x, int rows, int columns) {
  __shared__ float tile[16][17];
  const int tx = threadIdx.x, ty = threadIdx.y, top = blockIdx.y * 16, left = blockIdx.x * 16;
  if (top + ty < rows && left + tx < columns) tile[ty][tx] = x[(top + ty) * columns + left + tx];
  __syncthreads();
  if (left + ty < columns && top + tx < rows) y[(left + ty) * rows + top + tx] = tile[tx][ty];
}

// == product
__global__ void product(float* c, const float* a, const float* b, int m, int n, int depth) {
  __shared__ float as[16][16], bs[16][16];
  const int tx = threadIdx.x, ty = threadIdx.y, row = blockIdx.y * 16 + ty, column = blockIdx.x * 16 + tx;
  float sum = 0;
  for (int first = 0; first < depth; first += 16) {
    as[ty][tx] = 0;
    bs[ty][tx] = 0;
    if (row < m && first + tx < depth) as[ty][tx] = a[row * depth + first + tx];
    if (column < n && first + ty < depth) bs[ty][tx] = b[(first + ty) * n + column];
    __syncthreads();
    for (int k = 0; k < 16; ++k) sum += as[ty][k] * bs[k][tx];
    __syncthreads();
  }
  if (row < m && column < n) c[row * n + column] = sum;
}
// == product: packed weights
__global__ void product(float* c, const float* a, const float* transposed, int m, int n, int depth) {
  const int row = blockIdx.y * 16 + threadIdx.y, column = blockIdx.x * 16 + threadIdx.x;
  if (row >= m || column >= n) return;
  float sum = 0;
  for (int k = depth - 1; k >= 0; --k) sum += a[row * depth + k] * transposed[column * depth + k];
  c[row * n + column] = sum;
}

// == filter
__global__ void filter(float* y, const float* x, const float* taps, int n) {
  __shared__ float weights[5];
  const int t = threadIdx.x, i = blockIdx.x * BLOCK + t;
  if (t < 5) weights[t] = 1 / taps[t];
  __syncthreads();
  float sum = 0;
  for (int k = 0; k < 5; ++k)
    if (i + k < n) sum += weights[k] * x[i + k];
  if (i < n) y[i] = sum;
}
// == filter: packed weights
__global__ void filter(float* y, const float* x, const float* inverses, int n) {
  const int i = blockIdx.x * BLOCK + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < 5 && i + k < n; ++k) sum += inverses[k] * x[i + k];
  if (i < n) y[i] = sum;
}
