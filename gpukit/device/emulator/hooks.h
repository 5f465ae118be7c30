// With -fsanitize=thread, the compiler calls a function before each load and store. The sanitizer's own
// library is not linked. These functions stand in for it, and let the runtime switch threads there.
#pragma once
#include <cstddef>
#include <cstdint>

namespace emulator {
void before_load();
void before_store(const void* address);
}  // namespace emulator

#define ACCESSES(kind, bytes)                                          \
  void __tsan_##kind##read##bytes(void*) { emulator::before_load(); } \
  void __tsan_##kind##write##bytes(void* at) { emulator::before_store(at); }

// A Module's host code uses atomics, and the compiler leaves those to the library too.
#define UPDATE(bits, V, name, builtin) \
  V __tsan_atomic##bits##_##name(V* at, V value, int) { return builtin(at, value, __ATOMIC_SEQ_CST); }
#define COMPARE(bits, V, name)                                                                  \
  bool __tsan_atomic##bits##_##name(V* at, V* expected, V value, int, int) {                    \
    return __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
  }
#define ATOMICS(bits, V)                                                                               \
  V __tsan_atomic##bits##_load(V* at, int) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }           \
  void __tsan_atomic##bits##_store(V* at, V value, int) { __atomic_store_n(at, value, __ATOMIC_SEQ_CST); } \
  UPDATE(bits, V, exchange, __atomic_exchange_n)                                                       \
  UPDATE(bits, V, fetch_add, __atomic_fetch_add)                                                       \
  UPDATE(bits, V, fetch_sub, __atomic_fetch_sub)                                                       \
  UPDATE(bits, V, fetch_and, __atomic_fetch_and)                                                       \
  UPDATE(bits, V, fetch_or, __atomic_fetch_or)                                                         \
  UPDATE(bits, V, fetch_xor, __atomic_fetch_xor)                                                       \
  COMPARE(bits, V, compare_exchange_strong)                                                            \
  COMPARE(bits, V, compare_exchange_weak)

extern "C" {
ACCESSES(, 1) ACCESSES(, 2) ACCESSES(, 4) ACCESSES(, 8) ACCESSES(, 16)
ACCESSES(unaligned_, 2) ACCESSES(unaligned_, 4) ACCESSES(unaligned_, 8) ACCESSES(unaligned_, 16)
ATOMICS(8, uint8_t) ATOMICS(16, uint16_t) ATOMICS(32, uint32_t) ATOMICS(64, uint64_t)
void __tsan_read_range(void*, size_t) { emulator::before_load(); }
void __tsan_write_range(void* at, size_t) { emulator::before_store(at); }
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_init() {}
}
