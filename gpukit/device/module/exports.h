// Put before a Module's source. It lets Python call a function or launch a kernel of any type,
// given a block of arguments, and turns whatever would end the process into a message.
#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <exception>
#include <type_traits>

#include "../signature.h"

struct cublasContext;

namespace gpukit_module {
using gpukit_signature::Kind;
using gpukit_signature::Parameter;

template <class T, class = void> constexpr bool complete = false;
template <class T> constexpr bool complete<T, decltype(void(sizeof(T)))> = true;

// The letters are those of signature.py.
template <class P>
constexpr Parameter describe() {
  using V = std::remove_cv_t<std::remove_reference_t<P>>;
  using Target = std::remove_cv_t<std::remove_pointer_t<V>>;
  if constexpr (std::is_void_v<V>) return {0, 'v', 0, 1};
  else if constexpr (std::is_same_v<V, cudaStream_t>) return {1, 's', 0, 8};
  else if constexpr (std::is_same_v<V, cublasContext*>) return {1, 'L', 0, 8};
  else if constexpr (std::is_void_v<Target> || std::is_function_v<Target>) return {1, 'O', 0, 8};
  else if constexpr (!complete<Target>) return {1, std::is_pointer_v<V> ? 'O' : '?', 0, 8};
  else if constexpr (std::is_pointer_v<V>) return {1 + std::is_const_v<std::remove_pointer_t<V>>, Kind<Target>::code, sizeof(Target) % 65536, 8};
  else if constexpr (sizeof(V) > 4096 || (Kind<V>::code == 'V' && !std::is_trivially_copyable_v<V>)) return {0, '?', 0, 1};
  else return {0, Kind<V>::code, sizeof(V), alignof(V)};
}

struct Call {
  alignas(128) char arguments[32768];
  alignas(128) char result[4096];
  unsigned geometry[8];  // the grid, the block, shared bytes and blocks in a cluster
  cudaStream_t stream;
  void* address;
};

struct Export {
  void* address;
  void (*run)(Call&);
  long long count, shape[8];
  Parameter parameters[128];  // the result, and then the arguments
};

template <class P>
P take(Call& call, size_t& offset) {
  using V = std::remove_reference_t<P>;
  offset = (offset + alignof(V) - 1) / alignof(V) * alignof(V) + sizeof(V);
  return static_cast<P>(*reinterpret_cast<V*>(call.arguments + offset - sizeof(V)));
}

// Calls `use` with the arguments. Braces fix the order in which they are taken.
template <class... P>
struct InOrder {
  template <class F> InOrder(F use, P... values) { use(static_cast<P>(values)...); }
};

template <class R, class... P>
void describe_all(Export& to, R (*f)(P...)) {
  to = {(void*)f, nullptr, sizeof...(P), {}, {describe<R>(), describe<P>()...}};
  if (std::is_same_v<R, cudaError_t>) to.parameters[0].kind = 'E';
}

template <class... P> constexpr bool supported = ((describe<P>().kind != '?') && ...);

template <class R, class... P>
void function(Export& to, R (*f)(P...)) {
  describe_all(to, f);
  if constexpr (supported<P...>) to.run = [](Call& call) {
    size_t offset = 0;
    InOrder<P...>{[&](P... values) {
      const auto f = (R(*)(P...))call.address;
      if constexpr (std::is_void_v<R> || !supported<R>) f(static_cast<P>(values)...);
      else { const auto& result = f(static_cast<P>(values)...); memcpy(call.result, (const void*)&result, sizeof result); }
    }, take<P>(call, offset)...};
  };
}

template <class... P>
void kernel(Export& to, void (*k)(P...)) {
  describe_all(to, k);
  if constexpr (supported<P...>) to.run = [](Call& call) {
    size_t offset = 0;
    InOrder<P...>{[&](P... values) {
      const auto k = (void (*)(P...))call.address;
      const unsigned* g = call.geometry;
      const dim3 grid(g[0], g[1], g[2]), block(g[3], g[4], g[5]);
#ifdef GPUKIT_EMULATOR
      emulator::Launch(grid, block, g[6], call.stream, g[7]) = [&] { k(values...); };
#else
      if (g[6]) cudaFuncSetAttribute(k, cudaFuncAttributeMaxDynamicSharedMemorySize, g[6]);
      if (g[7] > 8) cudaFuncSetAttribute(k, cudaFuncAttributeNonPortableClusterSizeAllowed, 1);
      cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
      cluster.val.clusterDim = {g[7], 1, 1};
      const cudaLaunchConfig_t config = {grid, block, g[6], call.stream, &cluster, g[7] > 1};
      void* each[] = {(void*)&values..., nullptr};
      cudaLaunchKernelExC(&config, (const void*)k, each);
#endif
    }, take<P>(call, offset)...};
  };
}

template <class V>
void variable(Export& to, V* address, int axis = 0) {
  if constexpr (std::is_array_v<V>) {
    variable(to, (std::remove_extent_t<V>*)address, axis + 1);
    to.shape[axis] = std::extent_v<V>;
  } else {
    to = {(void*)address, [](Call& call) { cudaGetSymbolAddress((void**)call.result, (const void*)call.address); }};
    to.parameters[0] = {0, Kind<V>::code, 0, 1};
    to.shape[axis] = sizeof(V);  // the last of the shape is an element's bytes
  }
}

// Chooses among overloads.
template <class... P>
struct Taking {
  template <class R> static auto of(R (*f)(P...)) { return f; }
};

inline cudaDeviceProp properties() {
  cudaDeviceProp found = {};
  cudaGetDeviceProperties(&found, 0);
  return found;
}

static thread_local jmp_buf* way_out;
static thread_local char message[1024];

[[noreturn]] static void leave(const char* what, const char* detail) {
  snprintf(message, sizeof message, "%s%s", what, detail);
  fflush(nullptr);
  // In a kernel's thread, the emulator has poisoned this variable along with shared memory.
  if (way_out && way_out != (jmp_buf*)-1) longjmp(*way_out, 1);
  fprintf(stderr, "%s\n", message);
  __builtin_trap();
}
}  // namespace gpukit_module

// The linker sends the source's own calls of exit, abort and assert here.
extern "C" {
void __wrap_exit(int) { gpukit_module::leave("it called exit, and may have printed why", ""); }
void __wrap_abort() { gpukit_module::leave("it called abort", ""); }
void __wrap___assert_fail(const char* condition, const char*, unsigned, const char*) {
  gpukit_module::leave("an assertion failed: ", condition);
}
void gpukit_missing() { gpukit_module::leave("it called a function that is not linked", ""); }

// What went wrong, or nothing.
const char* gpukit_run(const gpukit_module::Export* what, const char* arguments, size_t bytes, const unsigned* geometry,
                       cudaStream_t stream, char* result, bool uses_cuda) {
  using namespace gpukit_module;
  Call call;
  memcpy(call.arguments, arguments, bytes), memcpy(call.geometry, geometry, sizeof call.geometry);
  call.stream = stream, call.address = what->address, message[0] = 0;
  memset(call.result, 0, 8);
  jmp_buf here;
  way_out = &here;
  if (!setjmp(here)) {
    try {
      what->run(call);
    } catch (const std::exception& error) {
      snprintf(message, sizeof message, "it threw: %s", error.what());
    } catch (...) {
      snprintf(message, sizeof message, "it threw an exception");
    }
  }
  way_out = nullptr;
  memcpy(result, call.result, sizeof call.result);
  cudaError_t status = uses_cuda ? cudaGetLastError() : cudaSuccess;
  if (!status && what->parameters[0].kind == 'E') memcpy(&status, result, sizeof status);
  const size_t used = strlen(message);
  if (status) snprintf(message + used, sizeof message - used, "%sCUDA says: %s", used ? ". " : "", cudaGetErrorString(status));
  return message;
}
}
