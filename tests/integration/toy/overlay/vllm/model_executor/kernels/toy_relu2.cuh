// SPDX-License-Identifier: Apache-2.0
// y = max(x, 0)^2, with a thread for each element.
#pragma once

struct Arguments {
  const T* x;
  T* y;
  i64 count;
};

extern "C" __global__ void toy_relu2(const Arguments arguments) {
  griddepcontrol_wait();
  const i64 n = blockIdx.x * kThreads + threadIdx.x;
  if (n >= arguments.count) return;
  const float x = float(arguments.x[n]);
  arguments.y[n] = T::round(x < 0 ? 0 : x * x);
}
