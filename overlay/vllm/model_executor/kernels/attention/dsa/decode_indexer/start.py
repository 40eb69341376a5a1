# SPDX-License-Identifier: Apache-2.0
"""What every GPU worker calls before it profiles its memory. It imports little."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker


def calibrate_indexers(worker: "Worker") -> None:
    config = worker.vllm_config
    # vLLM's own tests of the worker give it a configuration without layers.
    compilation = getattr(config, "compilation_config", None)
    layers = getattr(compilation, "static_forward_context", {}).values()
    if indexers := [each for each in layers if hasattr(each, "decode_indexer")]:
        from vllm.model_executor.kernels.attention.dsa.decode_indexer.calibrate import (
            calibrate,
        )

        calibrate(config, indexers)
