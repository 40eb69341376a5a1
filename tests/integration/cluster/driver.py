# SPDX-License-Identifier: Apache-2.0
"""Start vLLM's own Ray executors: driver.py SCENARIO...

A scenario is `workers` or `engines`, then optionally `=DIRECTORY`: what the other
machines have at the overlay's path.
"""

import importlib.util
import json
import os
import sys
from types import SimpleNamespace

import ray

from vllm.config import ModelConfig, ParallelConfig, VllmConfig
from vllm.v1.engine import core, utils
from vllm.v1.executor.abstract import Executor


def workers():
    parallel = ParallelConfig(
        tensor_parallel_size=2,
        distributed_executor_backend="ray",
        worker_cls="absent_gpu.Worker",
    )
    model = ModelConfig(
        os.environ["MODEL"], skip_tokenizer_init=True, enforce_eager=True
    )
    config = VllmConfig(model_config=model, parallel_config=parallel)
    # In two steps, so that one that refuses to start can be shut down too.
    executor = object.__new__(Executor.get_class(config))
    try:
        executor.__init__(config)
        if importlib.util.find_spec("vllm.overlay"):
            importlib.import_module("vllm.overlay.readiness").report_readiness(executor)
        return executor.collective_rpc("report")
    finally:
        executor.shutdown()


def engines():
    """The actors of data parallelism, each with no model in it."""

    class Engine:
        def __init__(self, **_):
            import vllm.envs

            self.digest = getattr(vllm.envs, "VLLM_OVERLAY_DIGEST", None)

        def wait_for_init(self):
            pass

        def run(self):
            return self.digest

    core.EngineCoreActor = Engine
    group = ray.util.placement_group([{"GPU": 1}, {"CPU": 1}])
    manager = utils.CoreEngineActorManager(
        VllmConfig(), SimpleNamespace(), Executor, False, [group], [0]
    )
    return ray.get(manager.run_refs)


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        kind, _, elsewhere = scenario.partition("=")
        if elsewhere:
            os.environ["_VLLM_OVERLAY_HOME"] = elsewhere
        # A job of its own, whose end frees the GPUs.
        with ray.init(os.environ["RAY_ADDRESS"], log_to_driver=False):
            try:
                result = {"workers": workers, "engines": engines}[kind]()
            except RuntimeError as error:
                result = str(error)
        print("RESULT", json.dumps(result), flush=True)
