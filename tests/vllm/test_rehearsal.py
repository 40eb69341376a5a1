# SPDX-License-Identifier: Apache-2.0
"""On a GPU that is on trial, a kernel that faults or hangs leaves its layer to stock.

With no GPU, g++ compiles the kernel for both processes, and a fault is a real one.
"""

import sys
from dataclasses import dataclass

import pytest
import torch

from tests.cards import card
from vllm.config import VllmConfig
from vllm.model_executor.kernels.jit.kernels import Kernels
from vllm.overlay import rehearsal, tuner
from vllm.overlay.fast_path import FastPath
from vllm.overlay.tunable import Outputs, Tunable, checked
from vllm_overlay.harness.cpu_cuda import kernels_on

SOURCE = """
struct Arguments {
  const int* x;
  float* y;
  i64 factor;
};

extern "C" __global__ void twice(const Arguments arguments) {
  griddepcontrol_wait();
  const volatile int& x = arguments.x[threadIdx.x];
  if (x == 0 || kFaults) *reinterpret_cast<volatile int*>(8) = 1;
  while (kHangs && x) {}
  arguments.y[threadIdx.x] = arguments.factor * x;
}
"""
ON_THE_CPU = """
from vllm.overlay.rehearsal import serve
from vllm_overlay.harness.cpu_cuda import CpuProgram
serve(lambda source, directories, _: CpuProgram(source, directories))
"""


@pytest.fixture
def twice(tmp_path):
    @dataclass(frozen=True)
    class Twice(Kernels):
        file = tmp_path / "twice.cuh"
        fault: str

        def constants(self):
            return {"kFaults": self.fault == "faults", "kHangs": self.fault == "hangs"}

    Twice.file.write_text(SOURCE)
    return Twice


class Layers(Tunable):
    route = "twice"

    def __init__(self, kernels, device):
        self.kind, self.candidates, self.device = kernels.fault, [kernels], device

    def outputs(self):
        # A view into a large storage, with a zero wherever a wrong offset would land.
        x = torch.zeros(1 << 19, dtype=torch.int32, device=self.device)[999:][:32]
        x += 1 + torch.arange(32, device=self.device)
        for _ in range(2):  # The second finds its copy kept.
            y, (kernels,) = torch.zeros(32, device=self.device), self.candidates
            words = kernels.pack(x=x, y=y, factor=2)
            kernels.program().launch("twice", (1, 1), 32, words)
            yield Outputs(2.0 * x, 2.0 * x, [y])

    def attach(self, member, speedups):
        return None if speedups is None else "twice"


def test_each_failure_leaves_its_kind_to_stock_and_others_serve(
    twice, device, monkeypatch
):
    monkeypatch.setattr(tuner, "is_on_trial", lambda: True)
    monkeypatch.setattr(rehearsal, "LAUNCH_SECONDS", 8)
    if device == "cpu":
        monkeypatch.setattr(rehearsal, "COMMAND", (sys.executable, "-c", ON_THE_CPU))
    path, faults = FastPath("twice", "Twice"), ("faults", "works", "hangs")
    with kernels_on(device):
        offered = [Layers(twice(each), device) for each in faults]
        tuner.tune(path, lambda *_: offered, VllmConfig(), None)
    found = {each.subject: each for each in path.decisions}
    assert [found[each].on for each in faults] == [False, True, False]
    assert found["faults"].reason.startswith("twice failed in a trial")
    assert "no end after 8 s" in found["hangs"].reason
    assert "vllm-overlay try-gpu" in found["hangs"].reason
    assert rehearsal.REHEARSAL._process is None


@pytest.mark.parametrize(
    ("capability", "setting", "is_on_trial"),
    [(86, "1", True), (120, "1", True), (86, "0", False), (90, "1", False)],
)
def test_only_other_gpus_are_on_trial(
    twice, monkeypatch, capability, setting, is_on_trial
):
    monkeypatch.setenv("VLLM_OVERLAY_OTHER_GPUS", setting)
    launches = []
    monkeypatch.setattr(
        rehearsal.REHEARSAL, "launch", lambda *given: launches.append(given)
    )
    with card(capability), kernels_on("cpu"):
        offered = [Layers(twice("works"), "cpu")]
        tuner.tune(FastPath("twice", "Twice"), lambda *_: offered, VllmConfig(), None)
        assert checked("every size", "some") == (
            "every size" if is_on_trial else "some"
        )
    assert len(launches) == 2 * is_on_trial
