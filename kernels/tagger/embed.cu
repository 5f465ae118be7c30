// Each token's FEATURES rows of one table, side by side. The last is cut short to fill EMBEDDED.

__device__ inline int element() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ inline int in_table(const int* features, int i) {
  const int token = i / EMBEDDED, column = i % EMBEDDED;
  return features[token * FEATURES + column / WIDTH] * WIDTH + column % WIDTH;
}

extern "C" __global__ void embed(const float* table, const int* features, float* embedded, int size) {
  if (element() < size) embedded[element()] = table[in_table(features, element())];
}

extern "C" __global__ void clear(float* dtable, int size) {
  if (element() < size) dtable[element()] = 0;
}

// Atomic additions come in any order, so the last bits differ from run to run.
// The padding, whose gradient is zero, would otherwise all queue for one row.
extern "C" __global__ void embed_backward(float* dtable, const int* features, const float* dembedded, int size) {
  const int i = element();
  if (i < size && dembedded[i] != 0) atomicAdd(&dtable[in_table(features, i)], dembedded[i]);
}
