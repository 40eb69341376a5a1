# SPDX-License-Identifier: Apache-2.0
"""What every GPU worker calls before it captures graphs. It needs nothing of CUDA's."""

from typing import TYPE_CHECKING

from vllm.model_executor.kernels.gemv.dense.hooks import kernels, why_not_engine
from vllm.overlay.measured import on_any_rank
from vllm.overlay.paths.linear_gemv import PATH
from vllm.overlay.reloads import guard_graphs

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def prepare_linear_layers(worker: "Worker") -> None:
    """Every rank of a tensor-parallel group has to call this, before graphs exist."""
    kernels.clear()
    if reason := on_any_rank(why_not_engine(worker.vllm_config)):
        PATH.report("off", reason)
        return
    from vllm.model_executor.kernels.gemv.dense.calibrate import calibrate
    from vllm.model_executor.kernels.gemv.dense.kinds import layouts_of

    config, model = worker.vllm_config, worker.get_model()
    calibrate(config, model)
    guard_graphs(worker.model_runner, PATH.name, layouts_of(model, config))
