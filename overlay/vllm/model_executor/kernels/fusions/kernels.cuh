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

// A token's gates, and then as many other values.
struct ActivationArguments {
  const T* x;
  T* output;
  i64 columns;
};

// output = silu(gate) * value. A thread takes eight columns.
extern "C" __global__ void __launch_bounds__(128) fused_activation(const ActivationArguments arguments) {
  struct alignas(16) Eight {
    T at[8];
  };
  const i64 columns = arguments.columns, column = 8 * (128 * blockIdx.x + threadIdx.x);
  griddepcontrol_launch_dependents(), griddepcontrol_wait();
  if (column >= columns) return;
  const T* x = arguments.x + 2 * blockIdx.y * columns + column;
  const Eight gates = *reinterpret_cast<const Eight*>(x);
  Eight values = *reinterpret_cast<const Eight*>(x + columns);
  UNROLL for (int n = 0; n < 8; ++n) {
    const float gate = float(gates.at[n]);
    values.at[n] = T::round(__fdividef(gate, 1 + __expf(-gate)) * float(values.at[n]));
  }
  *reinterpret_cast<Eight*>(arguments.output + blockIdx.y * columns + column) = values;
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
// A lane has kPairs pairs of columns, each of which rotate together.
template <int kPairs>
void rotate_head(const RopeArguments& arguments) {
  const int token = blockIdx.y, size = arguments.size, half = arguments.rotated / 2;
  int head = 4 * blockIdx.x + threadIdx.x / 32;
  const bool is_query = head < arguments.queries.count;
  if (!is_query) head -= arguments.queries.count;
  const bool is_value = !is_query && head >= arguments.keys.count;
  if (is_value) head -= arguments.keys.count;
  const Heads heads = is_query ? arguments.queries : is_value ? arguments.values : arguments.keys;
  if (head >= heads.count) return griddepcontrol_wait();

  const auto pair = [](int n) { return 32 * n + lane(); };
  int columns[kPairs][2];
  float weights[kPairs][2];
  UNROLL for (int n = 0; n < 2 * kPairs; ++n) {
    const int own = min(pair(n / 2), size / 2 - 1);
    const int column = columns[n / 2][n % 2] = arguments.is_neox && own < half ? own + n % 2 * half : 2 * own + n % 2;
    weights[n / 2][n % 2] = heads.weight ? float(heads.weight[column]) + arguments.offset : 1;
  }
  const int row_bytes = half * (arguments.has_fp32_table ? 8 : 4);
  const auto table_row = [&] {
    return arguments.table + i64(ld_no_allocate(reinterpret_cast<const u32*>(arguments.positions + token))) * row_bytes;
  };
  // The position may not be written yet. A wrong one only wastes the prefetch.
  if (32 * lane() < row_bytes) prefetch_to_l1(table_row() + 32 * lane());
  const Cache& cache = arguments.cache;
  const bool is_cached = cache.data && !is_query;
  const Scales scales = is_value ? arguments.value_scales : arguments.key_scales;
  const float* given = is_query ? arguments.query_scale : scales.data ? scales.data + head * scales.stride : nullptr;
  const float scale = given ? *given : 1;
  const T* from = heads.from + token * heads.stride + head * size;
  __syncwarp();
  griddepcontrol_wait();

  float values[kPairs][2], angles[kPairs][2], squares = 0;
  UNROLL for (int n = 0; n < 2 * kPairs; ++n) values[n / 2][n % 2] = float(from[columns[n / 2][n % 2]]);
  const i64 slot = is_cached ? arguments.slots[token] : -1;
  const u8* row = table_row();
  UNROLL for (int n = 0; n < 2 * kPairs; ++n) {
    const int index = n % 2 * half + min(pair(n / 2), half - 1);
    angles[n / 2][n % 2] = arguments.has_fp32_table ? *pointer<float>(row, index) : float(*pointer<T>(row, index));
    if (pair(n / 2) < size / 2) squares += values[n / 2][n % 2] * values[n / 2][n % 2];
  }
  const float factor = heads.weight ? rsqrtf(__fdividef(warp_sum(squares), size) + arguments.epsilon) : 1;
  UNROLL for (int n = 0; n < kPairs; ++n) {
    const float first = values[n][0] * factor * weights[n][0], second = values[n][1] * factor * weights[n][1];
    const bool rotates = !is_value && pair(n) < half;
    values[n][0] = rotates ? first * angles[n][0] - second * angles[n][1] : first;
    values[n][1] = rotates ? second * angles[n][0] + first * angles[n][1] : second;
  }

  const auto store = [&](u8* to, i64 first, bool is_fp8, auto value_of) {
    if (is_fp8) {
      UNROLL for (int n = 0; n < 2 * kPairs; ++n)
        if (pair(n / 2) < size / 2) to[first + columns[n / 2][n % 2]] = to_fp8(value_of(values[n / 2][n % 2]) / scale);
    } else {
      UNROLL for (int n = 0; n < 2 * kPairs; ++n)
        if (pair(n / 2) < size / 2) reinterpret_cast<T*>(to)[first + columns[n / 2][n % 2]] = T::round(values[n / 2][n % 2]);
    }
  };
  if (!is_value) store(heads.to, (token * heads.count + head) * size, is_query && given, [](float value) { return value; });
  if (slot < 0) return;
  const u32 page = u32(slot) / u32(cache.page_size), index = slot - page * cache.page_size;
  // Rounded twice, as by a write of its own.
  store(cache.data, page * cache.page_stride + head * cache.head_stride + index * cache.slot_stride + is_value * size,
        given, [](float value) { return float(T::round(value)); });
}

extern "C" __global__ void __launch_bounds__(128) fused_rope(const RopeArguments arguments) {
  griddepcontrol_launch_dependents();
  if (arguments.size <= 64) rotate_head<1>(arguments);
  else if (arguments.size <= 128) rotate_head<2>(arguments);
  else rotate_head<4>(arguments);
}
