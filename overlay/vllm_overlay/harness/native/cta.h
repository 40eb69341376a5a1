// SPDX-License-Identifier: Apache-2.0
// One CTA on a CPU. Each thread is a coroutine that runs until it has to wait.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <functional>

// For code that reads no global memory, which `early.h` would only slow down.
#define UNCHECKED __attribute__((no_sanitize("kernel-address")))

struct Extent {
  unsigned x;
};
inline Extent threadIdx, blockDim;

namespace cta {

constexpr int kMaxThreads = 1024;

struct Thread {
  jmp_buf resume;
  bool finished;
  alignas(16) char stack[64 << 10];
};
inline Thread threads[kMaxThreads];
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline bool progressed;

// Not swapcontext, which makes a system call at each switch.
UNCHECKED inline void yield() {
  if (!_setjmp(threads[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

// Where some threads wait for each other, and show each other a value.
struct Meeting {
  struct Shown {
    int values[kMaxThreads];
    int nonzero;
  };
  // The first to leave may be back before the last has read.
  Shown shown[2];
  unsigned generation;
  int arrived;

  UNCHECKED const Shown& join(int expected, int seat, int value) {
    const unsigned own = generation;
    Shown& current = shown[own % 2];
    current.values[seat] = value;
    current.nonzero = (arrived ? current.nonzero : 0) + (value != 0);
    progressed = true;
    if (++arrived == expected) arrived = 0, ++generation;
    // The last to arrive waits too, which keeps the threads in the scheduler's order.
    do yield();
    while (generation == own);
    return current;
  }
};
inline Meeting barrier, warps[kMaxThreads / 32];

UNCHECKED inline void enter() {
  yield();
  kernel();
  threads[threadIdx.x].finished = progressed = true;
  _longjmp(scheduler, 1);
}

UNCHECKED __attribute__((noinline)) inline void start(Thread& thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = thread.stack, .ss_flags = 0, .ss_size = sizeof(thread.stack)};
  makecontext(&context, enter, 0);
  thread.finished = false;
  if (!_setjmp(scheduler)) setcontext(&context);
}

UNCHECKED __attribute__((noinline)) inline void resume(Thread& thread) {
  if (!_setjmp(scheduler)) _longjmp(thread.resume, 1);
}

// Launches take the threads forwards and backwards in turn, so that a missing barrier
// shows as two different results. CTA_WARP_TURNS lets each warp run that far ahead.
UNCHECKED inline void run(unsigned size, std::function<void()> body) {
  static bool backwards = true;
  backwards = !backwards;
  const char* skew = std::getenv("CTA_WARP_TURNS");
  const unsigned turns = skew ? std::atoi(skew) : 1;
  kernel = body;
  blockDim.x = size;
  for (threadIdx.x = 0; threadIdx.x < size; ++threadIdx.x) start(threads[threadIdx.x]);
  for (unsigned left = size; left;) {
    progressed = false;
    for (unsigned turn = 0; turn < size * turns; ++turn) {
      const unsigned index = turn / (32 * turns) * 32 + turn % 32;
      Thread& thread = threads[threadIdx.x = backwards ? size - 1 - index : index];
      if (thread.finished) continue;
      resume(thread);
      left -= thread.finished;
    }
    if (!progressed) std::fputs("The CTA's threads are deadlocked.\n", stderr), std::abort();
  }
}

}  // namespace cta
