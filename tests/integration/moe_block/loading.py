# SPDX-License-Identifier: Apache-2.0
"""Load a case as vLLM would on a Hopper card, which need not be there."""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from tests import older_builds
from tests.sandbox import run
from tests.targets import absent_card_environment
from vllm_overlay.harness.gpu import gpu_name
from vllm_overlay.harness.offline import OFFLINE

# Asked now, because the absent card will answer too.
HAS_CARD = gpu_name() is not None


def run_module(module, *arguments, wrapper=(), **variables):
    env = absent_card_environment(**variables)
    if HAS_CARD:
        del env["CUDA_VISIBLE_DEVICES"]
    return run(*wrapper, sys.executable, "-m", module, *arguments, env=env)


def prepare_card():
    """Call this before vLLM is imported. With no card, only our kernels compute."""
    os.environ.update(OFFLINE)
    if not HAS_CARD:
        _install_absent_card()
    from vllm.model_executor.models import registry

    # It would import vLLM again for each architecture.
    registry._run_in_subprocess = lambda function: function()
    older_builds.install_if_asked()


def _install_absent_card():
    from tests.integration.absent_card import (
        compilers,
        hopper,
        humming,
        marlin,
        routers,
    )
    from vllm_overlay.harness.cpu_cuda import CpuProgram

    hopper.install(90)
    humming.install()
    marlin.install()
    routers.install()
    from vllm.model_executor.kernels.jit import nvrtc
    from vllm.model_executor.kernels.linear.cute_dsl import ll_bf16

    def requantise(output, values, scale, *_):
        output.copy_((values.float() / scale).clamp(-448, 448))

    compilers.RESULTS["_C::static_scaled_fp8_quant"] = requantise
    for_the_card = nvrtc.Program
    nvrtc.Program = lambda *given: for_the_card(*given) and CpuProgram(*given[:2])
    ll_bf16.ll_bf16_gemm = lambda x, weight: x.float() @ weight.float().T


def load(case):
    """vLLM's config, and each MoE parameter as a checkpoint would have it."""
    return load_with_model(case, keep="expert")[1:]


def load_with_model(case, keep):
    from vllm_overlay.harness.loading import load_model_and_config
    from vllm_overlay.harness.random_weights import RandomLoader

    fill, checkpoint = RandomLoader.load_weights, {}

    def fill_and_keep(loader, model, config):
        fill(loader, model, config)
        for name, parameter in model.named_parameters():
            if case.is_narrow and name.endswith("qweight"):
                codes = parameter.data.view(torch.uint8)
                codes.copy_((codes & 15).clamp(min=1) | (codes & 240).clamp(min=16))
            if "shared" in name and name.endswith("scale_inv"):
                # vLLM would requantise a linear layer to such scales, for DeepGEMM.
                parameter.data.copy_(parameter.data.float().log2().round().exp2())
            if name.endswith("w13_weight_scale") and parameter.ndim == 2:
                # Or vLLM would requantise the gate or the up rows to the other's scale.
                parameter.data.copy_(parameter.data[:, :1].clone())
            if keep in name:
                checkpoint[name] = parameter.data.clone()

    with (
        tempfile.TemporaryDirectory() as work,
        mock.patch.object(RandomLoader, "load_weights", fill_and_keep),
    ):
        return *load_model_and_config(work, **case.write(Path(work))), checkpoint
