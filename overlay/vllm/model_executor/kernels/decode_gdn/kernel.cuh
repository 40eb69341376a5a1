// SPDX-License-Identifier: Apache-2.0
// One token of a gated delta net. A block takes one value head:
//
//   beta = sigmoid(W_b h);  decay = exp(-exp(decay_log) * softplus(W_a h + decay_bias))
//   q, k, v = silu(convolution of the last four tokens); q and k are scaled to length 1
//   S = decay * S;  S += beta * (v - S k) k^T;  o = S q / sqrt(128)
//   output = rms_norm(o) * weight * gate(z)
//
// The states are older than the kernel before this one, so they load while that runs.
#pragma once

constexpr int kSize = 128, kGroup = kValueHeads / kKeyHeads, kWarps = 16;
constexpr int kChannels = (2 * kKeyHeads + kValueHeads) * kSize;
// Half of the warps take each gate, and a thread eight columns at a time.
constexpr int kGateThreads = 16 * kWarps, kPieces = (kHidden / 8 + kGateThreads - 1) / kGateThreads;

// All strides count elements.
struct Arguments {
  // The layer's input, and its projection: the channels, and then z.
  const T *hidden, *projected;
  i64 hidden_stride, projected_stride;
  const int* slots;
  i64 slots_stride;
  T* windows;
  i64 window_stride, channel_stride, tap_stride;
  State* states;
  i64 state_stride;
  const T* taps;
  // The rows of W_b, and then those of W_a.
  const T* gates;
  const float* decay_logs;
  const Bias* decay_biases;
  const Weight* weight;
  double epsilon;
  // By token and key head: how many blocks have read its window. Each launch leaves zeros.
  u32* readers;
  T* output;
};

template <class Value>
struct alignas(4 * sizeof(Value)) Four {
  Value at[4];
};

template <class Value>
Value narrow(float value) {
  if constexpr (sizeof(Value) == 4) return value;
  else return Value::round(value);
}

inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

inline float quad_sum(float value) {
  UNROLL for (int bit = 1; bit < 4; bit *= 2) value += __shfl_xor_sync(kAllLanes, value, bit);
  return value;
}

// Two blocks to an SM leave too few registers on some other GPUs.
#if __CUDA_ARCH__ == 900
constexpr int kBlocks = kPieces == 1 ? 2 : 1;
#else
constexpr int kBlocks = 1;
#endif

extern "C" __global__ void __launch_bounds__(32 * kWarps, kBlocks) decode_gdn(const Arguments arguments) {
  // The queries, the keys and the values.
  __shared__ Four<float> mixed[3][kSize / 4];
  __shared__ float gate_sums[kWarps], squares[kWarps];
  __shared__ bool is_last_reader;
  const int head = blockIdx.x, token = blockIdx.y, row = threadIdx.x / 4, run = threadIdx.x % 4;
  T* output = arguments.output + (token * kValueHeads + head) * kSize + row;
  const int slot = arguments.slots[token * arguments.slots_stride];
  // Padding has no state.
  if (slot <= 0) {
    griddepcontrol_wait(), griddepcontrol_launch_dependents();
    *output = T::round(0);
    return;
  }

  // Four threads have a row of the state.
  const auto stored =
      reinterpret_cast<Four<State>*>(arguments.states + slot * arguments.state_stride + (head * kSize + row) * kSize) + run;
  Four<State> state[kSize / 16];
  UNROLL for (int n = 0; n < kSize / 16; ++n) state[n] = stored[4 * n];

  // Twelve warps have a channel a thread.
  const int part = min(int(threadIdx.x) / kSize, 2), index = threadIdx.x % kSize;
  const bool convolves = threadIdx.x < 3 * kSize;
  const int channel = (part * kKeyHeads + (part < 2 ? head / kGroup : head)) * kSize + index;
  T* window = arguments.windows + slot * arguments.window_stride + channel * arguments.channel_stride;
  const Four<T> taps = reinterpret_cast<const Four<T>*>(arguments.taps)[channel];
  float& own = mixed[part][index / 4].at[index % 4];
  T past[3];
  if (convolves) {
    float sum = 0;
    UNROLL for (int n = 0; n < 3; ++n) sum += float(past[n] = window[n * arguments.tap_stride]) * float(taps.at[n]);
    own = sum;
  }
  const float rate = -__expf(arguments.decay_logs[head]), bias = float(arguments.decay_biases[head]);
  const float weight = float(arguments.weight[row]);
  const auto piece = [](int n) { return int(threadIdx.x % kGateThreads + n * kGateThreads); };
  const auto load = [&](const T* row, int n) {
    return ld_no_allocate(reinterpret_cast<const Words<4>*>(row) + min(piece(n), kHidden / 8 - 1));
  };
  Words<4> gates[kPieces];
  UNROLL for (int n = 0; n < kPieces; ++n)
    gates[n] = load(arguments.gates + (threadIdx.x / kGateThreads * kValueHeads + head) * kHidden, n);
  __syncthreads();
  // A group's heads share their queries' and keys' window. The last to have read it moves it on.
  if (threadIdx.x == 32 * kWarps - 1) {
    u32* readers = arguments.readers + token * kKeyHeads + head / kGroup;
    __threadfence();
    if ((is_last_reader = atomicAdd(readers, 1u) == kGroup - 1)) *readers = 0;
  }
  griddepcontrol_wait(), griddepcontrol_launch_dependents();

  const T* projected = arguments.projected + token * arguments.projected_stride;
  const T x = projected[channel];
  const float z = float(projected[kChannels + head * kSize + row]);
  float product = 0;
  UNROLL for (int n = 0; n < kPieces; ++n) {
    const Words<4> hidden = load(arguments.hidden + token * arguments.hidden_stride, n);
    const auto of = [](const Words<4>& words, int i) { return float(T{u16(words.at[i / 2] >> i % 2 * 16)}); };
    UNROLL for (int i = 0; i < 8; ++i)
      if (piece(n) < kHidden / 8) product += of(hidden, i) * of(gates[n], i);
  }
  product = warp_sum(product);
  if (lane() == 0) gate_sums[threadIdx.x / 32] = product;
  if (convolves) {
    const float sum = own + float(x) * float(taps.at[3]);
    own = sum * sigmoid(sum);
  }
  __syncthreads();
  float b = 0, a = bias;
  UNROLL for (int n = 0; n < kWarps / 2; ++n) b += gate_sums[n], a += gate_sums[kWarps / 2 + n];
  const float beta = sigmoid(b), decay = __expf(rate * (a > 20 ? a : __logf(1 + __expf(a))));
  if (convolves && (part == 2 || is_last_reader))
    UNROLL for (int n = 0; n < 3; ++n) window[n * arguments.tap_stride] = n < 2 ? past[n + 1] : x;

  float qq = 0, kk = 0, qk = 0, sq = 0, sk = 0;
  UNROLL for (int i = 0; i < 4; ++i) {
    const float q = mixed[0][lane()].at[i], k = mixed[1][lane()].at[i];
    qq += q * q, kk += k * k, qk += q * k;
  }
  UNROLL for (int n = 0; n < kSize / 16; ++n) {
    const Four<float> q = mixed[0][4 * n + run], k = mixed[1][4 * n + run];
    UNROLL for (int i = 0; i < 4; ++i) sq += float(state[n].at[i]) * q.at[i], sk += float(state[n].at[i]) * k.at[i];
  }
  const float to_query = rsqrtf((warp_sum(qq) + 1e-6f) * kSize), to_key = rsqrtf(warp_sum(kk) + 1e-6f);
  const float change = (mixed[2][row / 4].at[row % 4] - decay * quad_sum(sk) * to_key) * beta * to_key;
  const float value = (decay * quad_sum(sq) + change * warp_sum(qk)) * to_query;
  const float sum = warp_sum(value * value) / 4;
  if (lane() == 0) squares[threadIdx.x / 32] = sum;
  __syncthreads();

  UNROLL for (int n = 0; n < kSize / 16; ++n) {
    const Four<float> k = mixed[1][4 * n + run];
    Four<State> next;
    UNROLL for (int i = 0; i < 4; ++i) next.at[i] = narrow<State>(decay * float(state[n].at[i]) + change * k.at[i]);
    stored[4 * n] = next;
  }
  float total = 0;
  UNROLL for (int warp = 0; warp < kWarps; ++warp) total += squares[warp];
  const float gate = sigmoid(z) * (kHasSiluGate ? z : 1);
  if (run == 0) *output = T::round(value * rsqrtf(total / kSize + float(arguments.epsilon)) * weight * gate);
}
