// The textbook ladder of a float32 matrix product, c = a b, for square matrices whose side is a multiple of 128.
// Each kernel mends the main fault of the one before it. All take blocks of 256 threads.

// A thread has one element of c. In the naive kernel a warp runs down a column, and in the other along a row.
template <bool COALESCED>
__device__ void by_element(const float* a, const float* b, float* c, int n) {
  const int along = blockIdx.x * 32 + threadIdx.x % 32, across = blockIdx.y * 8 + threadIdx.x / 32;
  const int row = COALESCED ? across : along, column = COALESCED ? along : across;
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += a[row * n + k] * b[k * n + column];
  c[row * n + column] = sum;
}
__global__ void naive(const float* a, const float* b, float* c, int n) { by_element<false>(a, b, c, n); }
__global__ void coalesced(const float* a, const float* b, float* c, int n) { by_element<true>(a, b, c, n); }

// A block has a square of c, and takes the operands through shared memory in slabs of 16.
// A thread has ROWS by COLUMNS elements, so each value that it reads from there serves several.
template <int SIDE, int ROWS, int COLUMNS>
__device__ void by_tile(const float* a, const float* b, float* c, int n) {
  __shared__ float as[SIDE][16], bs[16][SIDE];
  constexpr int ACROSS = SIDE / COLUMNS;
  const int top = blockIdx.y * SIDE, left = blockIdx.x * SIDE;
  const int row = threadIdx.x / ACROSS * ROWS, column = threadIdx.x % ACROSS;
  float sums[ROWS][COLUMNS] = {};
  for (int first = 0; first < n; first += 16) {
    for (int i = threadIdx.x; i < SIDE * 16; i += 256) {
      as[i / 16][i % 16] = a[(top + i / 16) * n + first + i % 16];
      bs[i / SIDE][i % SIDE] = b[(first + i / SIDE) * n + left + i % SIDE];
    }
    __syncthreads();
    for (int k = 0; k < 16; ++k)
      for (int i = 0; i < ROWS; ++i)
        for (int j = 0; j < COLUMNS; ++j) sums[i][j] += as[row + i][k] * bs[k][column + j * ACROSS];
    __syncthreads();
  }
  for (int i = 0; i < ROWS; ++i)
    for (int j = 0; j < COLUMNS; ++j) c[(top + row + i) * n + left + column + j * ACROSS] = sums[i][j];
}
__global__ void tiled(const float* a, const float* b, float* c, int n) { by_tile<16, 1, 1>(a, b, c, n); }
__global__ void columns(const float* a, const float* b, float* c, int n) { by_tile<32, 4, 1>(a, b, c, n); }
__global__ void squares(const float* a, const float* b, float* c, int n) { by_tile<64, 4, 4>(a, b, c, n); }
