# SPDX-License-Identifier: Apache-2.0
"""vLLM's LM head and logits processor, with a shortlist attached and no engine."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.kernels.draft_head.shortlist import Rescore
from vllm.model_executor.kernels.draft_head.tuning import Heads
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.overlay.tunable import LOSES, WINS
from vllm_overlay.harness.cpu_cuda import kernels_on


class Model(torch.nn.Module):
    def __init__(self, head: ParallelLMHead) -> None:
        super().__init__()
        self.lm_head, self.logits_processor = head, LogitsProcessor(head.org_vocab_size)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, x)


def sharing_a_head(weights: torch.Tensor) -> torch.nn.ModuleDict:
    """A target and its drafter."""
    with set_current_vllm_config(VllmConfig()), weights.device:
        head = ParallelLMHead(*weights.shape, False, weights.dtype, disable_tp=True)
        head.weight.data.zero_()[: len(weights)] = weights
        return torch.nn.ModuleDict({"target": Model(head), "drafter": Model(head)})


@contextmanager
def attached(models: torch.nn.ModuleDict) -> Iterator[Heads]:
    """As if the first candidate had won at every size."""
    head = models["drafter"].lm_head
    rows, columns = head.weight.shape
    kind = Rescore(rows, columns, head.weight.dtype)
    with kernels_on(head.weight.device.type) as card:
        heads = Heads(kind, [head], models, card)
        wins = [WINS] + [LOSES] * len(heads.candidates[1:])
        heads.attach(kind, dict.fromkeys(heads.sizes, wins))
        yield heads
