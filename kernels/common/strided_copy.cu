// Copies between two layouts of one shape: how transposed, sliced and broadcast arrays are
// gathered before an operation and scattered after it. Elements are opaque, of type BITS.
struct Layouts { long long shape[AXES], from[AXES], to[AXES]; };  // The strides are in bytes.

extern "C" __global__ void strided_copy(const void* source, void* target, Layouts layouts, long long size) {
  long long rest = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  long long from = 0;
  long long to = 0;
  if (rest >= size) return;
#pragma unroll
  for (int axis = AXES - 1; axis >= 0; --axis) {
    const long long index = axis ? rest % layouts.shape[axis] : rest;
    rest /= layouts.shape[axis];
    from += index * layouts.from[axis];
    to += index * layouts.to[axis];
  }
  *(BITS*)((char*)target + to) = *(const BITS*)((const char*)source + from);
}
