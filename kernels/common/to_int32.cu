// This turns tags and lengths of any integer type into the int32 that kernels take. A value out of range
// becomes -1, so that it cannot wrap round into range.
extern "C" __global__ void to_int32(const FROM* from, int* to, long long count) {
  const long long i = 1ll * blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) to[i] = from[i] >= 0 && from[i] <= 0x7fffffff ? int(from[i]) : -1;
}
