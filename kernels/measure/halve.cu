// This halves an array in place, which gives the check other inputs. Halving rounds nothing, and keeps
// signs, zeros and order, so inputs that were valid seldom stop being so.
#include "../common/numbers.cuh"

extern "C" __global__ void halve(T* values, Index size) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < size) values[i] = narrow(widen(values[i]) / 2);
}
