// This multiplies an array in place, which gives the check other inputs. A positive factor keeps signs,
// zeros and order, so inputs that were valid seldom stop being so.
#include "../common/numbers.cuh"

extern "C" __global__ void scale(T* values, Index size, Real factor) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < size) values[i] = narrow(widen(values[i]) * factor);
}
