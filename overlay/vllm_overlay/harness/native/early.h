// SPDX-License-Identifier: Apache-2.0
// Notice a thread that touches global memory before it waits for the previous kernel.
//
// With -fsanitize=kernel-address, g++ calls the functions at the end for each load and store.
#pragma once

#include <cstdint>

#include "cta.h"

// The library's own memory, which has the threads' stacks and all shared memory.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start, _end;

namespace early {

struct Span {
  uintptr_t begin, end;
};
// What a kernel may touch at once.
inline const Span* allowed;
inline unsigned count;
inline bool is_checked[cta::kMaxThreads];
// The first address that it should not have touched.
inline uintptr_t violation;

UNCHECKED inline void touch(uintptr_t at) {
  if (!is_checked[threadIdx.x]) return;
  if (at >= uintptr_t(&__ehdr_start) && at < uintptr_t(&_end)) return;
  for (unsigned n = 0; n < count; ++n)
    if (at >= allowed[n].begin && at < allowed[n].end) return;
  if (!violation) violation = at;
}

}  // namespace early

#define ON_ACCESS(size)                                                                            \
  extern "C" UNCHECKED void __asan_load##size##_noabort(uintptr_t at) { early::touch(at); }        \
  extern "C" UNCHECKED void __asan_store##size##_noabort(uintptr_t at) { early::touch(at); }
ON_ACCESS(1) ON_ACCESS(2) ON_ACCESS(4) ON_ACCESS(8) ON_ACCESS(16) ON_ACCESS(N)
extern "C" UNCHECKED void __asan_handle_no_return() {}
extern "C" UNCHECKED void __asan_before_dynamic_init(const char*) {}
extern "C" UNCHECKED void __asan_after_dynamic_init() {}
