// The limit for memory-bound work: a copy, 16 bytes to a thread, with nothing else to do.
extern "C" __global__ void copy(const uint4* from, uint4* to, long long count) {
  const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i];
}
