# SPDX-License-Identifier: Apache-2.0
"""Python packs what the CUDA source declares, and the compiler confirms it."""

from dataclasses import dataclass

import pytest
import torch

from vllm.model_executor.kernels.jit import nvrtc
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm_overlay.harness.cpu_cuda import h200, kernels_on

SOURCE = """
struct Line {
  float slope;  // Four bytes, and then padding.
  double offset;

  float at(float x) const { return slope * x + offset; }
};
struct Arguments {
  const float *x, *unused;
  Line line;
  i64 count;
  float (*y)[kWidth];
};
extern "C" __global__ void line(const Arguments a) {
  griddepcontrol_wait();
  if (threadIdx.x < a.count) a.y[1][threadIdx.x] = a.line.at(a.x[threadIdx.x]);
}
"""
LINE = {"offset": 0.5, "slope": 3}


def declare(directory, source=SOURCE):
    @dataclass(frozen=True)
    class Lines(Kernels):
        file = directory / "line.cuh"

        def constants(self):
            return {"kWidth": 4}

    Lines.file.write_text(source)
    return Lines()


def test_arguments_are_packed_by_name_in_any_order(tmp_path, device):
    x, y = torch.arange(4.0, device=device), torch.zeros(2, 4, device=device)
    kernels = declare(tmp_path)
    with kernels_on(device):
        packed = kernels.pack(y=y, count=3, line=LINE, unused=None, x=x)
        kernels.program().launch("line", (1, 1), 32, packed)
    assert y.tolist() == [[0] * 4, [0.5, 3.5, 6.5, 0]]


def test_a_tensor_without_memory_is_refused(tmp_path):
    x = torch.ones(4, device="meta")
    with pytest.raises(TypeError, match="x has no memory"):
        declare(tmp_path).pack(x=x, unused=0, line=LINE, count=0, y=0)


@pytest.mark.parametrize("wrong", [{}, {"y": 0, "z": 0}])
def test_a_missing_or_unknown_argument_is_refused(tmp_path, wrong):
    with pytest.raises(TypeError, match=r"differ in \['[yz]'\]"):
        declare(tmp_path).pack(x=0, unused=0, line=LINE, count=0, **wrong)


def test_a_type_that_it_cannot_pack_is_refused(tmp_path):
    with pytest.raises(TypeError, match="int is not i64"):
        declare(tmp_path, SOURCE.replace("i64 count", "int count")).source()


@pytest.mark.parametrize("field", ["i64 count[2]", "i64 count;\n\n  i64 more"])
def test_a_struct_that_it_misreads_does_not_compile(tmp_path, field):
    kernels = declare(
        tmp_path, SOURCE.replace("i64 count", field).replace("a.count", "3")
    )
    with pytest.raises(RuntimeError, match="static assertion failed"):
        nvrtc.Program(kernels.source(), kernels.directories(), h200())
