# SPDX-License-Identifier: Apache-2.0
"""A worker for the absent GPU that answers vLLM's scheduler with made-up tokens."""

import gzip
import json
from pathlib import Path

from vllm import envs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class Worker(WorkerBase):
    """Each step launches one kernel, whose name tells whether the overlay is on."""

    def init_device(self):
        self.unread, self.steps = {}, 0

    def load_model(self):
        pass

    def get_kv_cache_layer_configs(self):
        return {}

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def initialize_from_config(self, _):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    def reset_mm_cache(self):
        pass

    def execute_model(self, step):
        self.steps += bool(step.num_scheduled_tokens)
        for request in step.scheduled_new_reqs:
            self.unread[request.req_id] = len(request.prompt_token_ids)
        for name, count in step.num_scheduled_tokens.items():
            self.unread[name] -= count
        names = list(step.num_scheduled_tokens)
        tokens = [[7] if self.unread[name] <= 0 else [] for name in names]
        return ModelRunnerOutput(names, tokens)

    def profile(self, is_start, *_, **__):
        on = getattr(envs, "VLLM_OVERLAY_DIGEST", None)
        names = ["moe_gemv_down"] if on else ["fused_moe_kernel"] * 2
        events = [
            {"cat": "kernel", "name": name, "ts": 50 * number, "dur": 30}
            for number, name in enumerate(names * self.steps)
        ]
        self.steps = 0
        if not is_start:
            path = Path(self.vllm_config.profiler_config.torch_profiler_dir)
            path.mkdir(parents=True, exist_ok=True)
            trace = json.dumps({"traceEvents": events}).encode()
            (path / "trace.json.gz").write_bytes(gzip.compress(trace))
