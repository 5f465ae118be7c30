// Put before every kernel. It leaves a description of the kernel's parameters in the binary,
// where signature.py finds it, so that Python can convert and check each argument.
struct __half; struct __half2; struct __nv_bfloat16; struct __nv_bfloat162;
namespace gpukit_signature {
template <class V> struct Kind { static constexpr char code = __is_enum(V) ? 'i' : 'V'; };
template <class V> struct Kind<const V> : Kind<V> {};
template <class V> struct Kind<volatile V> : Kind<V> {};
template <class V> struct Kind<const volatile V> : Kind<V> {};
#define GPUKIT_KIND(type, letter) template <> struct Kind<type> { static constexpr char code = letter; };
GPUKIT_KIND(bool, 'b') GPUKIT_KIND(float, 'f') GPUKIT_KIND(double, 'f') GPUKIT_KIND(char, 'c')
GPUKIT_KIND(signed char, 'i') GPUKIT_KIND(short, 'i') GPUKIT_KIND(int, 'i') GPUKIT_KIND(long, 'i')
GPUKIT_KIND(long long, 'i') GPUKIT_KIND(unsigned char, 'c') GPUKIT_KIND(unsigned short, 'u')
GPUKIT_KIND(unsigned, 'u') GPUKIT_KIND(unsigned long, 'u') GPUKIT_KIND(unsigned long long, 'u')
// CUDA's own types. Vectors of integers have no letter, since they are the usual way to move any 16 bytes.
GPUKIT_KIND(__half, 'H') GPUKIT_KIND(__half2, 'H') GPUKIT_KIND(__nv_bfloat16, 'B') GPUKIT_KIND(__nv_bfloat162, 'B')
GPUKIT_KIND(float2, 'F') GPUKIT_KIND(float3, 'F') GPUKIT_KIND(float4, 'F')
GPUKIT_KIND(double2, 'D') GPUKIT_KIND(double4, 'D') GPUKIT_KIND(dim3, 'G')

struct Parameter { char pointer, kind; unsigned short size, alignment; };
template <class V> struct Of { static constexpr Parameter value = {0, Kind<V>::code, sizeof(V), alignof(V)}; };
template <class V> struct Of<V*> { static constexpr Parameter value = {1, Kind<V>::code, sizeof(V), 8}; };
// A pointer to const is marked, so that two streams may read one array at once.
template <class V> struct Of<const V*> {
  static constexpr Parameter value = {2, Of<V*>::value.kind, Of<V*>::value.size, 8};
};
template <> struct Of<void*> : Of<char*> {};
template <> struct Of<const void*> : Of<char*> {};

template <int N> struct Table { char mark[16]; unsigned short count; Parameter parameters[N + 1]; };
template <class F> struct Describe;
template <class... P> struct Describe<void (*)(P...)> {
  using Type = Table<sizeof...(P)>;
  static constexpr Type value = {"gpukit:params:1", sizeof...(P), {Of<P>::value...}};
};

// A kernel may share its name with a function of CUDA's, such as norm. Only the kernel returns void.
template <class... P> auto kernel_among(void (*kernel)(P...)) -> decltype(kernel);
}  // namespace gpukit_signature

#ifndef GPUKIT_ENTRY
#define GPUKIT_ENTRY(...)
#endif
#define GPUKIT_EXPORT(...)                                                                        \
  using GpukitKernel = decltype(gpukit_signature::kernel_among(&__VA_ARGS__));                    \
  using GpukitDescription = gpukit_signature::Describe<GpukitKernel>;                             \
  extern "C" { __device__ GpukitDescription::Type gpukit_parameters = GpukitDescription::value; } \
  GPUKIT_ENTRY(*GpukitKernel(&__VA_ARGS__))
