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
    """A step takes 100 ms, and the overlay's 200."""

    def load_model(self):
        self.model_runner = SimpleNamespace(get_model=torch.nn.Module)

    def execute_model(self, step):
        if tokens := step.total_num_scheduled_tokens:
            on = bool(getattr(envs, "VLLM_OVERLAY_DIGEST", None))
            time.sleep(0.1 + 0.1 * on)
            with Path(os.environ["STEPS_LOG"]).open("a") as log:
                print(tokens, on, file=log)
        return super().execute_model(step)
