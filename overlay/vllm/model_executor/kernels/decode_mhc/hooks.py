# SPDX-License-Identifier: Apache-2.0
"""What the worker calls before it captures graphs, and vLLM's mHC in each step."""

from typing import TYPE_CHECKING, Any

import torch

from vllm.config import VllmConfig
from vllm.model_executor.kernels.decode_mhc import launch
from vllm.model_executor.kernels.hopper.requirements import why_not_kernels
from vllm.overlay import measured
from vllm.overlay.fast_path import Checks, predicate, unless
from vllm.overlay.paths.decode_mhc import ENABLED, PATH
from vllm.overlay.watch import full_name

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

MAX_TOKENS = 16
# By name, since other cards and models should not have to import it.
_LAYER = "vllm.models.deepseek_v4.nvidia.model.DeepseekV4DecoderLayer"
# Those whose kernels have passed their check on every rank.
hidden_sizes: set[int] = set()


def try_post_and_pre(
    tensors: tuple[Any, ...], constants: tuple[Any, ...], norm_eps: float
) -> launch.Outputs | None:
    """None leaves the call to stock. The tuples are in the orders of `launch`."""
    shape = tensors[0].shape
    if not 0 < shape[0] <= MAX_TOKENS or shape[-1] not in hidden_sizes:
        return None
    inputs = launch.Inputs._make(tensors)
    if inputs.norm is None or not launch.is_readable(inputs):
        return None
    PATH.count("mhc")
    return launch.run(inputs, launch.Constants._make((*constants, norm_eps)))


def prepare_mhc(worker: "Worker") -> None:
    """Every rank of a tensor-parallel group has to call this."""
    hidden_sizes.clear()
    if not hasattr(worker, "get_model"):  # As in vLLM's own tests of the worker.
        return
    for hidden in candidates(worker.vllm_config, worker.get_model()):
        with measured.outside_memory_peak():
            own = _why_not_accurate(hidden, worker.device)
        # Ranks that rounded the streams differently could choose different experts.
        if reason := measured.on_any_rank(own):
            PATH.log(f"{PATH.title}: stock", reason, warn=True)
        else:
            hidden_sizes.add(hidden)
            report(hidden)


def report(hidden: int) -> None:
    PATH.report(
        f"up to {MAX_TOKENS} tokens", of=f"a hidden size of {hidden}", route="mhc"
    )


def candidates(config: VllmConfig, model: torch.nn.Module) -> list[int]:
    """The hidden sizes of the layers that call `mhc_fused_post_pre_tilelang`."""
    layers = [each for each in model.modules() if hasattr(each, "hc_ffn_fn")]
    sizes = []
    for kind, shape in dict.fromkeys((type(m), m.hc_ffn_fn.shape) for m in layers):
        own = _why_not_layer(config, kind) or launch.why_not_shape(shape)
        if reason := measured.on_any_rank(own):
            PATH.report("off", reason)
        else:
            sizes.append(shape[1] // launch.STREAMS)
    return sizes


@predicate
def _why_not_layer(config: VllmConfig, kind: type) -> Checks:
    yield ENABLED.read() == "0", "VLLM_OVERLAY_DECODE_MHC is 0"
    yield unless(why_not_kernels(config))
    yield full_name(kind) != _LAYER, "the model is not DeepSeek-V4"


def _why_not_accurate(hidden: int, device: torch.device) -> str | None:
    """This also loads the kernels before any graph does."""
    from vllm.model_executor.kernels.decode_mhc import trial

    try:
        inputs = trial.random_inputs(MAX_TOKENS, hidden, device)
        error = trial.error(launch.run(inputs, trial.CONSTANTS), inputs)
    # Such as no NVRTC. The model works without these kernels.
    except Exception as failure:
        return f"their trial failed ({type(failure).__name__}: {failure})"
    return None if error < trial.TOLERANCE else "they differ from vLLM's reference"
