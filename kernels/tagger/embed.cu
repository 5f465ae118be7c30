// Each of a token's FEATURES features names a row of one table, which is WIDTH wide. The token's
// embedding is those rows side by side, with the last cut short so that there are EMBEDDED columns.

__device__ inline int element() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Returns where in the table the embeddings' i-th element comes from.
__device__ inline int in_table(const int* features, int i) {
  const int token = i / EMBEDDED;
  const int column = i % EMBEDDED;
  const int row = features[token * FEATURES + column / WIDTH];
  return row * WIDTH + column % WIDTH;
}

extern "C" __global__ void embed(const float* table, const int* features, float* embedded, int size) {
  if (element() < size) embedded[element()] = table[in_table(features, element())];
}

extern "C" __global__ void clear(float* dtable, int size) {
  if (element() < size) dtable[element()] = 0;
}

// Atomic additions come in any order, so the last bits differ from run to run.
// Zeros are skipped, because all of the padding would otherwise queue for one row of the table.
extern "C" __global__ void embed_backward(float* dtable, const int* features, const float* dembedded, int size) {
  const int i = element();
  if (i < size && dembedded[i] != 0) atomicAdd(&dtable[in_table(features, i)], dembedded[i]);
}
