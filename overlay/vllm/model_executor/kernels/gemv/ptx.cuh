// SPDX-License-Identifier: Apache-2.0
// The instructions that C++ cannot spell. No other header holds assembly.
#pragma once

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 at[kCount];
};

// `multiply` and `subtract` work on pairs. `mma` adds a 16 x 16 by 16 x 8 product.
#define HALF_TYPE(Name, ptx, mantissa, bias)                                              \
  struct Name {                                                                           \
    static constexpr int kMantissa = mantissa, kBias = bias;                              \
    u16 bits;                                                                             \
    explicit operator float() const {                                                     \
      float value;                                                                        \
      asm("cvt.f32." ptx " %0, %1;" : "=f"(value) : "h"(bits));                           \
      return value;                                                                       \
    }                                                                                     \
    static Name round(float value) {                                                      \
      Name result;                                                                        \
      asm("cvt.rn." ptx ".f32 %0, %1;" : "=h"(result.bits) : "f"(value));                 \
      return result;                                                                      \
    }                                                                                     \
    static u32 pack(float low, float high) {                                              \
      u32 pair;                                                                           \
      asm("cvt.rn." ptx "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));         \
      return pair;                                                                        \
    }                                                                                     \
    static u32 multiply(u32 a, u32 b) {                                                   \
      asm("mul.rn." ptx "x2 %0, %0, %1;" : "+r"(a) : "r"(b));                             \
      return a;                                                                           \
    }                                                                                     \
    static u32 subtract(u32 a, u32 b) {                                                   \
      asm("sub.rn." ptx "x2 %0, %0, %1;" : "+r"(a) : "r"(b));                             \
      return a;                                                                           \
    }                                                                                     \
    static void mma(float (&c)[4], const Words<4>& a, u32 b0, u32 b1) {                   \
      asm("mma.sync.aligned.m16n8k16.row.col.f32." ptx "." ptx ".f32 "                    \
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                \
          : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));    \
    }                                                                                     \
  }

HALF_TYPE(Bf16, "bf16", 7, 127);
HALF_TYPE(Fp16, "f16", 10, 15);

// Each nibble of `choice` picks a byte of {high, low}. With its top bit set, it
// picks eight copies of that byte's sign.
inline u32 pick_bytes(u32 low, u32 high, u32 choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choice));
  return low;
}

// (a & mask) | b. Given two constants, the compiler would take two instructions.
inline u32 mask_or(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// Unlike sqrtf it has no branch, so several can overlap.
inline float approximate_root(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

// Weights are read once, so they bypass the L1. With .nc, ptxas would move these
// loads past any barrier.
inline Words<4> read_once(const Words<4>* from) {
  Words<4> to;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
               : "l"(from));
  return to;
}

inline u32 read_once(const u32* from) {
  u32 to;
  asm volatile("ld.global.L1::no_allocate.b32 %0, [%1];" : "=r"(to) : "l"(from));
  return to;
}

// The same pointer, which the compiler keeps whole and only adds constants to.
template <class Value>
const Value* pinned(const Value* pointer) {
  const u8* bytes = reinterpret_cast<const u8*>(pointer);
  asm("" : "+l"(bytes));
  __builtin_assume(__isGlobal(bytes));
  return reinterpret_cast<const Value*>(bytes);
}

inline void prefetch_to_l1(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }

inline void prefetch_to_l2(const void* at, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(bytes));
}

// Programmatic dependent launch.
inline void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
inline void start_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
