# SPDX-License-Identifier: Apache-2.0
"""A made-up worker whose steps take a known time, and longer with the overlay."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import absent_engine
import torch

from vllm import envs


class Worker(absent_engine.Worker):
    """A step computes for 100 ms. The overlay's computes 20 more, and sleeps for 80."""

    def load_model(self):
        self.model_runner = SimpleNamespace(get_model=torch.nn.Module)
        # As vLLM has it for gpt-oss on a GPU.
        self.vllm_config.compilation_config.max_cudagraph_capture_size = 1024

    def execute_model(self, step):
        if tokens := step.total_num_scheduled_tokens:
            on = bool(getattr(envs, "VLLM_OVERLAY_DIGEST", None))
            end = time.thread_time() + 0.1 + 0.02 * on
            while time.thread_time() < end:
                pass
            time.sleep(0.08 * on)
            with Path(os.environ["STEPS_LOG"]).open("a") as log:
                print(tokens, on, *sorted(os.sched_getaffinity(0)), file=log)
        return super().execute_model(step)
