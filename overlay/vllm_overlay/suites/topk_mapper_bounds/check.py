# SPDX-License-Identifier: Apache-2.0
"""The top-k mappers of V4 and V4.1, stock and patched, and `check`'s rows for them."""

import importlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from vllm_overlay.harness.finding import Finding
from vllm_overlay.harness.stock import stock_module
from vllm_overlay.suites.deepseek_v4.inputs import topk_row

_MODULES = {
    "deepseek_v4": "vllm.models.deepseek_v4.common.ops.cache_utils",
    "deepseek_v41": "vllm.models.deepseek_v41.common.ops.cache_utils",
}
MODELS = tuple(_MODULES)
Mapper = Callable[..., tuple[torch.Tensor, torch.Tensor]]


class Arguments(NamedTuple):
    indices: torch.Tensor
    requests: torch.Tensor
    table: torch.Tensor
    block_size: int
    is_valid: torch.Tensor


def valid_rows(
    rows: int, device: str, width: int = 512, blocks: int = 128
) -> Arguments:
    random = torch.Generator(device).manual_seed(0)
    with torch.device(device):
        return Arguments(
            torch.stack([topk_row(64 * blocks, width, random) for _ in range(rows)]),
            torch.arange(rows, dtype=torch.int32),
            torch.randperm(rows * blocks, generator=random).int().view(rows, blocks),
            64,
            torch.ones(rows, dtype=torch.bool),
        )


def patched(model: str) -> Mapper:
    module = importlib.import_module(_MODULES[model])
    return module.compute_global_topk_indices_and_lens


def stock(model: str) -> Mapper:
    return stock_module(_MODULES[model]).compute_global_topk_indices_and_lens


def findings(device: str = "cpu") -> Iterator[Finding]:
    whole = valid_rows(4, device, width=64)
    whole.is_valid[2] = False
    # What lies past this table is in the same allocation, and harmless to read.
    arguments = whole._replace(table=whole.table[:2])
    for model in MODELS:
        before, after = (mapper(model)(*arguments)[0] for mapper in (stock, patched))
        strays = [int((slots[2:] >= 0).sum()) for slots in (before, after)]
        yield Finding(
            f"{model}, rows past the table",
            f"{strays[0]} reads",
            f"{strays[1]} reads",
            strays[1] == 0 and torch.equal(before[:2], after[:2]),
        )
