# SPDX-License-Identifier: Apache-2.0
"""Start vLLM's engine without weights, and stop it just before it would run the model.

By then it has chosen its kernels, its attention backends and its CUDA graphs.
"""

from contextlib import nullcontext
from typing import Any, NoReturn

import vllm.v1.worker.gpu_worker as gpu_worker
from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import core
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm_overlay.harness.absent import peers
from vllm_overlay.harness.absent.device import constant
from vllm_overlay.harness.absent.hollow import Hollow
from vllm_overlay.harness.absent.loader import LOAD_FORMAT


class _Built(BaseException):
    pass


class _Executor(UniProcExecutor):
    def get_kv_cache_layer_configs(self) -> list[Any]:
        layers = super().get_kv_cache_layer_configs()
        return list(layers * self.parallel_config.world_size)

    def determine_available_memory(self) -> list[int]:
        """All of the card: whether the model fits is not the question."""
        memory = self.driver_worker.init_snapshot.total_memory
        return [memory] * self.parallel_config.world_size

    def compile_or_warm_up_model(self) -> NoReturn:
        raise _Built(self.driver_worker.model_runner)

    def shutdown(self) -> None:
        """vLLM's asks the driver."""


def configure(model: str, words: list[str]) -> VllmConfig:
    """`words` are options of `vllm serve`."""
    # It would import vLLM again for each architecture.
    registry._run_in_subprocess = lambda function: function()
    current_platform.is_cumem_allocator_available = constant(True)  # For sleep mode.
    parser = make_arg_parser(FlexibleArgumentParser())
    parser.error = _refuse
    arguments = AsyncEngineArgs.from_cli_args(
        parser.parse_args(["--model", model, *words])
    )
    # It needs the tokenizer, and matters only to a request with a thinking budget.
    arguments.reasoning_parser, arguments.reasoning_config = "", None
    arguments.structured_outputs_config.reasoning_parser = ""
    arguments.load_format, arguments.model_loader_extra_config = LOAD_FORMAT, {}
    arguments.skip_tokenizer_init = True
    arguments.distributed_executor_backend = arguments.data_parallel_backend = "mp"
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def build_runner(config: VllmConfig) -> GPUModelRunner:
    """The first rank's model runner, as it is when its graphs have been captured."""
    _keep_to_this_process(config)
    peers.install(config.parallel_config)
    Hollow().__enter__()
    try:
        core.EngineCore(config, _Executor, False)
    except _Built as built:
        runner: GPUModelRunner = built.args[0]
    drafter = getattr(runner.speculator, "prefill_cudagraph_manager", None)
    for manager in filter(None, (runner.cudagraph_manager, drafter)):
        manager._graphs_captured = True
    return runner


def _keep_to_this_process(config: VllmConfig) -> None:
    """Leave out what would reach the driver, or another process."""
    config.cache_config.enable_extensible_kv_cache = False
    config.weight_transfer_config = config.model_share_config = None
    gpu_worker.Worker._maybe_get_memory_pool_context = constant(nullcontext())
    gpu_worker.ensure_kv_transfer_initialized = constant()
    gpu_worker.ensure_ec_transfer_initialized = constant()
    core.measure_encoder_output_widths = constant()
