# SPDX-License-Identifier: Apache-2.0
"""The CPU twin fails a kernel that touches its inputs before it waits for them."""

import numpy as np
import pytest
import torch

from vllm_overlay.harness.cpu_cuda import CpuProgram, RaceError

WAIT = "griddepcontrol_wait();"
WEIGHT, INPUT = "float w = a.weight[n];", "float x = a.x[n];"
STORE = "a.y[n] = w * x;"
KERNELS = {
    "right": (WEIGHT, WAIT, INPUT, STORE),
    "reads_early": (WEIGHT, INPUT, WAIT, STORE),
    "writes_early": (WEIGHT, "a.y[n] = 0;", WAIT, INPUT, "a.y[n] += w * x;"),
    "never_waits": (WEIGHT, INPUT, STORE),
    "one_thread_does_not_wait": (WEIGHT, f"if (n != 31) {WAIT}", INPUT, STORE),
    "reads_past_the_weights": ("float w = a.weight[n + 1];", WAIT, INPUT, STORE),
}


@pytest.fixture(scope="module")
def launch():
    source = "#include <ptx.cuh>\nstruct Arguments { float *weight, *x, *y; };"
    for name, lines in KERNELS.items():
        body = f"const int n = threadIdx.x; {' '.join(lines)}"
        source += f'extern "C" void {name}(const Arguments a) {{ {body} }}'
    program = CpuProgram(source, ())

    def run(name):
        weight, x, y = torch.arange(96.0).view(3, 32)
        words = np.array([each.data_ptr() for each in (weight, x, y)], np.uint64)
        program.launch(name, (1, 1), 32, words, early=[weight])
        return torch.equal(y, weight * x)

    return run


def test_weights_may_be_read_before_the_wait(launch):
    assert launch("right")


@pytest.mark.parametrize("name", list(KERNELS)[1:])
def test_nothing_else_may(launch, name):
    with pytest.raises(RaceError, match=f"{name} touches what word [12] "):
        launch(name)
