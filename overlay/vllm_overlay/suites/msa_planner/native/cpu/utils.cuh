// SPDX-License-Identifier: Apache-2.0
// Found before MSA's header of this name, which needs the CUDA toolkit.
#pragma once

#define FLASHINFER_CUDA_CALL(call) static_cast<void>(call)

inline int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }
