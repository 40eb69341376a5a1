# SPDX-License-Identifier: Apache-2.0
"""vLLM's graph manager for a model's real configuration, with nothing captured."""

import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

import vllm.v1.worker.gpu.cudagraph_utils as cudagraph_utils
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import EngineArgs
from vllm.overlay import device
from vllm.platforms import current_platform
from vllm_overlay.suites.deepseek_v4 import model

_ONE_RANK = SimpleNamespace(is_first_rank=True, is_last_rank=True)


def engine_config(directory: Path | None = None, **options: Any) -> Any:
    """Of DeepSeek-V4, unless `directory` has another model."""
    with tempfile.TemporaryDirectory() as default:
        model.write_config(Path(default))
        arguments = EngineArgs(
            str(directory or default), skip_tokenizer_init=True, **options
        )
        return arguments.create_engine_config()


def graph_manager(
    config: Any,
    requests: tuple[int, ...] = (1, 2, 16),
    rows: int = 1,
    mode: CUDAGraphMode = CUDAGraphMode.FULL_AND_PIECEWISE,
) -> Any:
    """It plans as on an NVIDIA GPU."""
    compilation = config.compilation_config
    compilation.cudagraph_mode = mode
    compilation.decode_cudagraph_capture_request_sizes = list(requests)
    compilation.prefill_cudagraph_capture_token_sizes = [8, 64]
    compilation.max_cudagraph_capture_size = max(64, rows * max(requests))
    card = device.current_device()
    with (
        # With no GPU, as on an A100.
        mock.patch.object(
            device, "_current", replace(card, capability=card.capability or 80)
        ),
        mock.patch.object(cudagraph_utils, "get_pp_group", lambda: _ONE_RANK),
        mock.patch.object(current_platform, "get_global_graph_pool", lambda: None),
    ):
        manager = cudagraph_utils.ModelCudaGraphManager(
            config, torch.device("cpu"), mode, {rows: max(requests)}
        )
    manager._graphs_captured = True
    return manager


def replayed(manager: Any, lengths: list[int], rows: int = 1) -> Any:
    """The descriptor of the graph that a decode step of these requests replays."""
    count = len(lengths)
    descriptor = manager.dispatch(count, count * rows, rows, num_active_loras=0)
    batch = SimpleNamespace(seq_lens_cpu_upper_bound=torch.tensor(lengths))
    return manager.context_buckets.select(descriptor, batch)
