// This copy is the limit for memory-bound work: each thread moves 16 bytes and does nothing else.
extern "C" __global__ void copy(const uint4* from, uint4* to, long long count) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i];
}
