// Put before signature.h: the letters of CUDA's own types, which signature.py has dtypes for.
// Vectors of integers have none, since they are the usual way to move any 16 bytes.
struct __half; struct __half2; struct __nv_bfloat16; struct __nv_bfloat162;
namespace gpukit_signature {
template <class V> struct Kind;
#define GPUKIT_KIND(type, letter) template <> struct Kind<type> { static constexpr char code = letter; };
GPUKIT_KIND(__half, 'H') GPUKIT_KIND(__half2, 'H') GPUKIT_KIND(__nv_bfloat16, 'B') GPUKIT_KIND(__nv_bfloat162, 'B')
GPUKIT_KIND(float2, 'F') GPUKIT_KIND(float3, 'F') GPUKIT_KIND(float4, 'F')
GPUKIT_KIND(double2, 'D') GPUKIT_KIND(double4, 'D') GPUKIT_KIND(dim3, 'G')
// A pointer to const is marked, so that two streams may read one array at once.
template <class V> struct Of;
template <class V> struct Of<const V*> {
  static constexpr decltype(Of<V*>::value) value = {2, Of<V*>::value.kind, Of<V*>::value.size, 8};
};
}  // namespace gpukit_signature

// A kernel may share its name with a function of CUDA's, such as norm. Only the kernel returns void.
namespace gpukit_signature {
template <class... P> auto kernel_among(void (*kernel)(P...)) -> decltype(kernel);
}
#define GPUKIT_EXPORT_KERNEL(...)                                              \
  using GpukitKernel = decltype(gpukit_signature::kernel_among(&__VA_ARGS__)); \
  GPUKIT_EXPORT(*GpukitKernel(&__VA_ARGS__))
