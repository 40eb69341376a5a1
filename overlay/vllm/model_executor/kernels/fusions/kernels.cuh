// SPDX-License-Identifier: Apache-2.0
// The small kernels between a layer's large ones. They hold few registers, so each lets the next
// kernel start before it waits for the last.
#pragma once

struct NormArguments {
  RmsNorm norm;
  i64 columns;
};

extern "C" __global__ void __launch_bounds__(1024) fused_norm(const NormArguments arguments) {
  griddepcontrol_launch_dependents();
  normalize_token<T, 1>(arguments.norm, blockIdx.x, arguments.columns, [] { griddepcontrol_wait(); });
}

// Of each token. `weight` is that of an RMSNorm on each head, if there is one.
struct Heads {
  const T *from, *weight;
  u8* to;
  i64 stride, count;
};

// As decode_attention_write takes them. All strides count elements.
struct Cache {
  u8* data;
  i64 page_stride, head_stride, slot_stride, page_size;
};

struct Scales {
  const float* data;
  i64 stride;
};

struct RopeArguments {
  // There are values only with a cache.
  Heads queries, keys, values;
  float epsilon, offset;
  i64 size, rotated, is_neox, has_fp32_table;
  const i64* positions;
  // For each position, the cosines and then the sines.
  const u8* table;
  // With these, the queries and the cache are in FP8.
  const float* query_scale;
  Scales key_scales, value_scales;
  Cache cache;
  const i64* slots;
};

inline u8 to_fp8(float value) {
  if constexpr (kHasFp8) return cvt_satfinite_e4m3x2(value, 0);
  else return 0;
}

// A warp takes one head of one token: its norm, its rotation and its write to the cache.
extern "C" __global__ void __launch_bounds__(128) fused_rope(const RopeArguments arguments) {
  constexpr int kPairs = 4;
  griddepcontrol_launch_dependents();
  const int token = blockIdx.y, size = arguments.size, half = arguments.rotated / 2;
  int head = 4 * blockIdx.x + threadIdx.x / 32;
  const bool is_query = head < arguments.queries.count;
  if (!is_query) head -= arguments.queries.count;
  const bool is_value = !is_query && head >= arguments.keys.count;
  if (is_value) head -= arguments.keys.count;
  const Heads heads = is_query ? arguments.queries : is_value ? arguments.values : arguments.keys;
  if (head >= heads.count) return griddepcontrol_wait();

  // The two columns that rotate together.
  const auto pair = [](int n) { return 32 * n + lane(); };
  const auto column = [&](int n, int which) {
    const int own = min(pair(n), size / 2 - 1);
    return arguments.is_neox && own < half ? own + which * half : 2 * own + which;
  };
  float weights[kPairs][2];
  UNROLL for (int n = 0; n < 2 * kPairs; ++n)
    weights[n / 2][n % 2] = heads.weight ? float(heads.weight[column(n / 2, n % 2)]) + arguments.offset : 1;
  const auto table_row = [&] {
    const i64 position = ld_no_allocate(reinterpret_cast<const u32*>(arguments.positions + token));
    return arguments.table + position * half * (arguments.has_fp32_table ? 8 : 4);
  };
  // The position may not be written yet. A wrong one only wastes the prefetch.
  if (32 * lane() < half * (arguments.has_fp32_table ? 8 : 4)) prefetch_to_l1(table_row() + 32 * lane());
  __syncwarp();
  griddepcontrol_wait();

  const T* from = heads.from + token * heads.stride + head * size;
  float values[kPairs][2], squares = 0;
  UNROLL for (int n = 0; n < 2 * kPairs; ++n) values[n / 2][n % 2] = float(from[column(n / 2, n % 2)]);
  const u8* angles = table_row();
  const Cache& cache = arguments.cache;
  const i64 slot = cache.data && !is_query ? arguments.slots[token] : -1;
  const Scales scales = is_value ? arguments.value_scales : arguments.key_scales;
  const float* given = is_query ? arguments.query_scale : scales.data ? scales.data + head * scales.stride : nullptr;
  const float scale = given ? *given : 1;

  float factor = 1;
  if (heads.weight) {
    UNROLL for (int n = 0; n < 2 * kPairs; ++n)
      if (pair(n / 2) < size / 2) squares += values[n / 2][n % 2] * values[n / 2][n % 2];
    factor = rsqrtf(warp_sum(squares) / size + arguments.epsilon);
  }
  const auto angle = [&](int index) {
    return arguments.has_fp32_table ? *pointer<float>(angles, index) : float(*pointer<T>(angles, index));
  };
  UNROLL for (int n = 0; n < kPairs; ++n) {
    const float first = values[n][0] * factor * weights[n][0], second = values[n][1] * factor * weights[n][1];
    const bool rotates = !is_value && pair(n) < half;
    const float cosine = angle(min(pair(n), half - 1)), sine = angle(half + min(pair(n), half - 1));
    values[n][0] = rotates ? first * cosine - second * sine : first;
    values[n][1] = rotates ? second * cosine + first * sine : second;
  }

  const i64 output = (token * heads.count + head) * size;
  const u32 page = u32(slot) / max(u32(cache.page_size), 1u), index = slot - page * cache.page_size;
  const i64 cached = page * cache.page_stride + head * cache.head_stride + index * cache.slot_stride + is_value * size;
  UNROLL for (int n = 0; n < 2 * kPairs; ++n) {
    if (pair(n / 2) >= size / 2) break;
    const int own = column(n / 2, n % 2);
    const T value = T::round(values[n / 2][n % 2]);
    if (is_query && given) heads.to[output + own] = to_fp8(values[n / 2][n % 2] / scale);
    else if (!is_value) reinterpret_cast<T*>(heads.to)[output + own] = value;
    if (slot < 0) continue;
    if (given) cache.data[cached + own] = to_fp8(float(value) / scale);
    else reinterpret_cast<T*>(cache.data)[cached + own] = value;
  }
}
