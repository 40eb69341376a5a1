# SPDX-License-Identifier: Apache-2.0
"""Load a model as a worker would, with random weights and without an engine."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import (
    get_tp_group,
    init_distributed_environment,
    initialize_model_parallel,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.overlay.reasons import Unsupported
from vllm.v1.worker.workspace import init_workspace_manager
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.random_weights import LOAD_FORMAT


def load_model(model: Path | str, ranks: int = 1, **options: Any) -> VllmConfig:
    """The layers are in its `static_forward_context`. `options` are `vllm.LLM`'s.

    With several tensor-parallel ranks it is the first one's share, and cannot reduce.
    """
    return load_model_and_config(model, ranks, **options)[1]


def load_model_and_config(
    model: Path | str, ranks: int = 1, **options: Any
) -> tuple[torch.nn.Module, VllmConfig]:
    defaults = {
        "skip_tokenizer_init": True,
        "load_format": LOAD_FORMAT,
        "max_model_len": 1024,
        "max_num_seqs": 32,
    }
    config = EngineArgs(str(model), **defaults | options).create_engine_config()
    with set_current_vllm_config(config):
        _start_worker()
        config.parallel_config.tensor_parallel_size = get_tp_group().world_size = ranks
        return get_model(vllm_config=config), config


@functools.cache
def _start_worker() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    init_distributed_environment(1, 0, local_rank=0, backend="gloo")
    initialize_model_parallel()
    init_workspace_manager(torch.device("cuda:0"))


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """Turn a fast path's refusal into a command's error."""
    try:
        yield
    except Unsupported as refusal:
        raise OverlayError(f"{what}, because {refusal}.") from None
