# SPDX-License-Identifier: Apache-2.0
"""Warm up for a GPU that need not be there, and then make calls that launch nothing."""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton

from tests.cards import card
from vllm.model_executor.kernels.attention.dsa.decode_indexer import hooks, route
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layer import Crossover
from vllm.model_executor.kernels.attention.dsa.decode_indexer.warmup import warm_up
from vllm.model_executor.kernels.jit import nvrtc
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm_overlay.harness.absent.launches import compile_for
from vllm_overlay.suites.dsv4_indexer.step import Step

capability, heads, top_k = map(int, sys.argv[1:])
compile_for(capability)
built, launched = {}, set()
run = triton.JITFunction.run


def compile_only(kernel, *arguments, warmup, **options):
    binary = run(kernel, *arguments, warmup=True, **options)
    built[binary.hash] = binary
    if not warmup:
        launched.add(binary.name)


def load_nothing(program, name, shared_bytes):
    metadata = SimpleNamespace(shared=shared_bytes)
    built[program.binary] = SimpleNamespace(name=name, metadata=metadata)


def launch_nothing(program, name, *arguments, early):
    load_nothing(program, name, arguments[-1])
    launched.add(name)


triton.JITFunction.run = compile_only
nvrtc.Program.load, nvrtc.Program.launch = load_nothing, launch_nothing
torch.bmm = mock.Mock()
os.environ["VLLM_OVERLAY_INDEXER_WORKSPACE_MB"] = "2"
registry = JitWarmupRegistry(None)
with (
    registry.activate(),
    mock.patch("vllm.config.VllmConfig.num_speculative_tokens", 7),
    mock.patch.object(hooks, "HEADS", heads),  # A step has no model to ask.
):
    Step([[1]], "cpu", top_k, max_keys=262144)
steps = [
    Step([[keys] * rows] * requests, "cpu", top_k, heads=heads)
    for rows in range(1, 9)
    for requests, keys in ((1, 1), (3, 1000), (16, 2500), (1, 16385), (300, 64))
]

type(current_platform).get_device_capability = classmethod(
    lambda *_, **__: DeviceCapability(*divmod(capability, 10))
)
current_platform.is_cuda = route.has_deep_gemm = lambda: True
card(capability).start()
registry._registrations = {warm_up: registry._registrations[warm_up]}
registry.warmup()
warm = dict(built)
for step in steps:
    step.layer.k_cache.decode_indexer = hooks.LayerInfo(
        top_k, heads=heads, crossovers=(Crossover(step.rows, 1, 0),)
    )
    step()
shared = {}
for binary in built.values():
    shared[binary.name] = max(binary.metadata.shared, shared.get(binary.name, 0))
late = [binary.name for key, binary in built.items() if key not in warm]
print(json.dumps({"shared": shared, "launched": sorted(launched), "late": late}))
