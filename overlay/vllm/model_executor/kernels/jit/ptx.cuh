// SPDX-License-Identifier: Apache-2.0
// The instructions that C++ cannot spell. No other header holds assembly.
#pragma once

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define OFFSET(Struct, field) __INTADDR__(&((Struct*)0)->field)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

template <int kCount>
struct alignas(4 * kCount) Words {
  u32 at[kCount];
};

#if __CUDA_ARCH__ >= 900
#define MULTIPLY(ptx) "mul.rn." ptx "x2 %0, %0, %1;"
#define SUBTRACT(ptx, minus_one) "sub.rn." ptx "x2 %0, %0, %1;"
#else
// Before sm_90, BF16 has only fma. It rounds once, so the results are the same.
#define MULTIPLY(ptx) "{.reg .b32 c; mov.b32 c, 0x80008000; fma.rn." ptx "x2 %0, %0, %1, c;}"
#define SUBTRACT(ptx, minus_one) "{.reg .b32 c; mov.b32 c, " minus_one "; fma.rn." ptx "x2 %0, %1, c, %0;}"
#endif

// `multiply` and `subtract` work on pairs. `mma` adds a 16 x 16 by 16 x 8 product.
#define HALF_TYPE(Name, ptx, mantissa, bias, minus_one)                                   \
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
      asm(MULTIPLY(ptx) : "+r"(a) : "r"(b));                                              \
      return a;                                                                           \
    }                                                                                     \
    static u32 subtract(u32 a, u32 b) {                                                   \
      asm(SUBTRACT(ptx, minus_one) : "+r"(a) : "r"(b));                                   \
      return a;                                                                           \
    }                                                                                     \
    static void mma(float (&c)[4], const Words<4>& a, u32 b0, u32 b1) {                   \
      asm("mma.sync.aligned.m16n8k16.row.col.f32." ptx "." ptx ".f32 "                    \
          "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                \
          : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));    \
    }                                                                                     \
  }

HALF_TYPE(Bf16, "bf16", 7, 127, "0xbf80bf80");
HALF_TYPE(Fp16, "f16", 10, 15, "0xbc00bc00");

// Each nibble of `choice` picks a byte of {high, low}. With its top bit set, it
// picks eight copies of that byte's sign.
inline u32 prmt(u32 low, u32 high, u32 choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choice));
  return low;
}

// (a & mask) | b. Given two constants, the compiler would take two instructions.
inline u32 lop3_and_or(u32 a, u32 mask, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// The two E4M3 values of the low half, exactly. Both conversions need sm_89.
inline u32 cvt_f16x2_e4m3x2(u32 pair) {
  u32 wide;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide) : "h"(u16(pair)));
  return wide;
}

inline u16 cvt_satfinite_e4m3x2(float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}

// Unlike sqrtf it has no branch, so several can overlap.
inline float sqrt_approx(float value) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(value));
  return value;
}

inline float rcp_approx(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Weights are read once, so they bypass the L1. With .nc, ptxas would move these
// loads past any barrier.
inline Words<4> ld_no_allocate(const Words<4>* from) {
  Words<4> to;
  asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
               : "l"(from));
  return to;
}

// The caches evict these first.
inline Words<4> ld_cs(const Words<4>* from) {
  Words<4> to;
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
               : "l"(from));
  return to;
}

inline u32 ld_no_allocate(const u32* from) {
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
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(bytes));
#else
  UNROLL for (u32 line = 0; line < bytes; line += 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const u8*>(at) + line));
#endif
}

// Copy to shared memory, while the thread goes on. Its copies end group by group.
inline void cp_async(Words<4>* to, const Words<4>* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(to))), "l"(from) : "memory");
}
inline void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16 bits from shared memory. Lane 8m + r points at row r of matrix m.
// Lane 4g + t gets column g of the rows 2t and 2t + 1, of each.
inline Words<4> ldmatrix_trans(const Words<4>* row) {
  Words<4> to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
               : "r"(u32(__cvta_generic_to_shared(row)))
               : "memory");
  return to;
}

// A barrier for that many of the block's threads, in whole warps.
inline void bar_sync(int count) { asm volatile("bar.sync 1, %0;" ::"r"(count) : "memory"); }

// The launch's dynamic shared memory.
template <class Value>
Value& dynamic_shared() {
  extern __shared__ __align__(1024) u8 dynamic_bytes[];
  return *reinterpret_cast<Value*>(dynamic_bytes);
}

// Only on sm_90a: a warpgroup's product of two 64 x 128 matrices of E4M3, `a` times the transpose of `b`, which
// runs while its threads go on. `b` is in shared memory, in the 128-byte swizzle.
inline void wgmma_async(float (&c)[32], const Words<4> (&a)[4], const void* b) {
  const u64 descriptor = u64(1) << 62 | u64(1024 / 16) << 32 | u32(__cvta_generic_to_shared(b)) / 16;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#define EIGHT(use, n) use(c[n]), use(c[n + 1]), use(c[n + 2]), use(c[n + 3]), \
                      use(c[n + 4]), use(c[n + 5]), use(c[n + 6]), use(c[n + 7])
#define STEP(use, n, adds)                                                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {"                               \
               "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "               \
               "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "    \
               "{%32, %33, %34, %35}, %36, " adds ", 1, 1;"                                           \
               : EIGHT(use, 0), EIGHT(use, 8), EIGHT(use, 16), EIGHT(use, 24)                         \
               : "r"(a[n].at[0]), "r"(a[n].at[1]), "r"(a[n].at[2]), "r"(a[n].at[3]),                  \
                 "l"(descriptor + 2 * n))
  STEP("=f", 0, "0");
  UNROLL for (int n = 1; n < 4; ++n) STEP("+f", n, "1");
#undef STEP
#undef EIGHT
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

inline void wgmma_wait(float (&c)[32]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLL for (float& value : c) asm volatile("" : "+f"(value)::"memory");
}

// Between a thread's stores to shared memory and the barrier after which such a product reads them.
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Programmatic dependent launch. Before sm_90, a kernel starts once the last one has ended.
#if __CUDA_ARCH__ >= 900
inline void griddepcontrol_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
inline void griddepcontrol_launch_dependents() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}
#else
inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}
#endif
