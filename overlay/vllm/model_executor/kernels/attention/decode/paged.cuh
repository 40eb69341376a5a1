// SPDX-License-Identifier: Apache-2.0
// What both ways to attend share: the cache, its write, and the merge of partial results.
//
// A step is three kernels that overlap. `write` stores the new keys and values, `attend` splits
// the keys among blocks, and `combine` merges the blocks' results.
#pragma once

// A page has whole tiles of keys.
constexpr int kTile = 16;
constexpr bool kIsFp8 = sizeof(Kv) == 1;
constexpr float kLog2e = 1.44269504f, kLowest = -1e30f;

// A slot has a key and then its value. All strides count elements.
struct Cache {
  Kv* data;
  i64 page_stride, head_stride, slot_stride, page_size;

  Kv* slot(i64 page, int head, u32 index) const {
    return data + page * page_stride + head * head_stride + index * slot_stride;
  }
};

// Of FP8 values: one for each KV head, or with a stride of 0, one for all.
struct Scales {
  const float* data;
  i64 stride;

  float of(int head) const { return kIsFp8 ? data[head * stride] : 1; }
};

struct WriteArguments {
  Cache cache;
  const T *keys, *values;
  i64 key_stride, value_stride;
  const i64* slots;
  Scales key_scales, value_scales;
};

extern "C" __global__ void decode_attention_write(const WriteArguments arguments) {
  constexpr int kPieces = kSize / 8;
  griddepcontrol_launch_dependents();
  griddepcontrol_wait();
  const int token = blockIdx.x, head = blockIdx.y, piece = threadIdx.x;
  if (piece >= 2 * kPieces) return;
  const T* from = piece < kPieces ? arguments.keys + token * arguments.key_stride
                                  : arguments.values + token * arguments.value_stride;
  const Words<4> words = ld_no_allocate(
      reinterpret_cast<const Words<4>*>(from + head * kSize) + piece % kPieces);
  const float scale = piece < kPieces ? arguments.key_scales.of(head) : arguments.value_scales.of(head);
  const i64 slot = arguments.slots[token], size = arguments.cache.page_size;
  if (slot < 0) return;
  Kv* to = arguments.cache.slot(slot / size, head, slot % size);
  if constexpr (kIsFp8) {
    const auto narrow = [&](u32 pair) -> u32 {
      return cvt_satfinite_e4m3x2(float(T{u16(pair)}) / scale, float(T{u16(pair >> 16)}) / scale);
    };
    reinterpret_cast<Words<2>*>(to)[piece] = {narrow(words.at[0]) | narrow(words.at[1]) << 16,
                                              narrow(words.at[2]) | narrow(words.at[3]) << 16};
  } else {
    reinterpret_cast<Words<4>*>(to)[piece] = words;
  }
}

struct alignas(16) Four {
  float at[4];
};

// Online softmax's running maximum, in units of log 2, and its denominator.
struct alignas(8) Norm {
  float largest, total;
};

// Four columns of one head.
struct Part {
  Four sums = {};
  Norm norm = {kLowest, 0};

  template <int kCount>
  void add(const Part (&parts)[kCount]) {
    float largest = norm.largest;
    UNROLL for (int n = 0; n < kCount; ++n) largest = fmaxf(largest, parts[n].norm.largest);
    Part sum = {{}, {largest, 0}};
    UNROLL for (int n = 0; n <= kCount; ++n) {
      const Part& part = n < kCount ? parts[n] : *this;
      const float factor = exp2f(part.norm.largest - largest);
      sum.norm.total += factor * part.norm.total;
      UNROLL for (int i = 0; i < 4; ++i) sum.sums.at[i] += factor * part.sums.at[i];
    }
    *this = sum;
  }
};

// A block merges `count` results for one head of one token, in eight teams of threads.
// `read(index, piece)` gives four columns of one. With none, the output is zero.
template <int kAtOnce>
void combine(const auto& arguments, int token, int head, int count, auto read) {
  constexpr int kTeams = 8;
  __shared__ Four sums[kTeams][kSize / 4];
  __shared__ Norm norms[kTeams];
  const int team = threadIdx.x / (kSize / 4), piece = threadIdx.x % (kSize / 4);
  Part own;
  if (arguments.sinks && team == 0) own.norm = {fmaxf(float(arguments.sinks[head]) * kLog2e, 2 * kLowest), 1};
  griddepcontrol_wait();

  NO_UNROLL for (int first = team; first < count; first += kTeams * kAtOnce) {
    Part parts[kAtOnce];
    UNROLL for (int n = 0; n < kAtOnce; ++n)
      if (first + n * kTeams < count) parts[n] = read(first + n * kTeams, piece);
    own.add(parts);
  }
  sums[team][piece] = own.sums;
  if (piece == 0) norms[team] = own.norm;
  __syncthreads();
  if (team) return;
  Part others[kTeams - 1];
  UNROLL for (int n = 1; n < kTeams; ++n) others[n - 1] = {sums[n][piece], norms[n]};
  own.add(others);
  const float factor = count ? __fdividef(1, own.norm.total) : 0;
  const float* at = own.sums.at;
  reinterpret_cast<Words<2>*>(arguments.output + token * arguments.output_stride + head * kSize)[piece] = {
      T::pack(at[0] * factor, at[1] * factor), T::pack(at[2] * factor, at[3] * factor)};
}
