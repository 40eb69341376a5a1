# SPDX-License-Identifier: Apache-2.0
"""Each start compares the path's kernels with FP32. No stock could take their place."""

from collections.abc import Iterator
from functools import partial

import torch

from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import (
    HEAD_DIM,
    HEADS,
    PAGE_KEYS,
    Batch,
    Size,
)
from vllm.model_executor.kernels.attention.dsa.decode_indexer.layout import new_scores
from vllm.model_executor.kernels.attention.dsa.decode_indexer.paged import score_paged
from vllm.model_executor.kernels.attention.dsa.decode_indexer.select import select
from vllm.model_executor.kernels.attention.dsa.decode_indexer.tiled import (
    plan_tiles,
    score_tiled,
)
from vllm.model_executor.kernels.mhc import triton_prenorm
from vllm.models.deepseek_v4.nvidia.portable import compressor, gathered, queries
from vllm.models.deepseek_v4.nvidia.portable.attention import PortableAttention
from vllm.models.deepseek_v4.nvidia.portable.attention_trial import (
    AttentionTrial,
    rotated,
)
from vllm.models.deepseek_v4.nvidia.portable.prefill import Score
from vllm.models.deepseek_v4.nvidia.portable.widened import WidenedAttention
from vllm.overlay.reasons import Checks
from vllm.overlay.tunable import Speedups, Tunable, errors

# A part's name, and its relative error.
Errors = Iterator[tuple[str, float]]
_FP8 = torch.float8_e4m3fn
# E4M3 alone gives 0.03, and a wrong key or scale ten times that.
_TOLERANCE = 0.06


class Kernels(Tunable):
    candidates, otherwise = (), "the start stops"

    def __init__(self, kind: WidenedAttention, device: torch.device) -> None:
        self.kind, self._device = kind, device

    def checks(self) -> Checks:
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus), self._device:
            torch.random.default_generator.manual_seed(0)
            if gpus:
                torch.cuda.manual_seed(0)
            found = list(errors_of(self.kind))
        for part, error in found:
            yield not error <= _TOLERANCE, f"{part} is {error:.2f} from FP32"

    def attach(self, member: object, speedups: Speedups | None) -> None:
        if speedups is None:
            raise RuntimeError(
                "DeepSeek-V4's portable kernels failed their check on this GPU. Report "
                "this, with the warning that says why and `vllm-overlay try-gpu`."
            )


def kinds_in(model: torch.nn.Module) -> list[Tunable]:
    layers = [each for each in model.modules() if isinstance(each, PortableAttention)]
    kinds = {each.widened: each.attn_sink.device for each in layers}
    return [Kernels(*each) for each in kinds.items()]


def errors_of(layer: WidenedAttention) -> Errors:
    """Of all that such a layer launches, on the default device."""
    trial = AttentionTrial(layer, 390, 3)
    exact = trial.exact()
    yield "the attention of a long prefill", _error(trial.widened(), exact)
    yield "the sparse attention", _error(trial.sparse(), exact)
    yield "mHC's GEMM", _prenorm()
    if layer.ratio > 1:
        yield "the compressor", _compressor(512, layer.ratio)
    if layer.top_k:
        yield "the indexer's compressor", _compressor(HEAD_DIM, layer.ratio)
        yield "the indexer's query", _queries()
        yield from _indexer(layer.top_k)


def _error(output: torch.Tensor, exact: torch.Tensor) -> float:
    return float(errors(output.float(), exact).max())


def _cos_sin(angles: torch.Tensor) -> torch.Tensor:
    return torch.cat([angles.cos(), angles.sin()], 1)


def _prenorm() -> float:
    x, weights = torch.randn(33, 448).bfloat16(), torch.randn(24, 448)
    products, squares = torch.empty(3, 33, 24), torch.empty(3, 33)
    triton_prenorm.prenorm_gemm(x, weights, products, squares)
    ours = torch.cat([products.sum(0), squares.sum(0).sqrt()[:, None]], 1)
    x = x.float()
    return _error(ours, torch.cat([x @ weights.T, x.norm(dim=1, keepdim=True)], 1))


def _compressor(dim: int, ratio: int) -> float:
    """The second key of a request, as the second of its page."""
    runs, page, rows = (2 if ratio == 4 else 1), 4, 256 // ratio
    states = torch.randn(2 * ratio, 2, runs, dim)  # By token: its values and its gates.
    norm, angles = torch.randn(dim).bfloat16(), 7 * torch.rand(2 * ratio, 32)
    cache = torch.zeros(rows * (584 if dim == 512 else 132), dtype=torch.uint8)
    table, one = torch.arange(2 * ratio // page).int(), torch.ones(1).long()
    compressor.launch_for(dim, ratio)(
        (1,),
        *(states, norm, _cos_sin(angles), cache, (2 * ratio - 1) * one, one, one),
        *(
            0 * one.int(),
            table,
            page * states.stride(0),
            len(cache),
            0,
            page,
            rows,
            1e-6,
        ),
    )
    if dim == 512:
        codes, rope = cache[576:1024].view(_FP8).float(), cache[1024:1152]
        scales = 2.0 ** (cache[rows * 576 + 8 :][:7] - 127.0).repeat_interleave(64)
        ours = torch.cat([codes * scales, rope.view(torch.bfloat16).float()])
    else:
        scale = cache[rows * dim :].view(torch.float32)[1]
        ours = cache[dim : 2 * dim].view(_FP8).float() * scale
    earlier = [states[:ratio, :, 0]] * (runs - 1)
    values, gates = torch.cat([*earlier, states[ratio:, :, -1]]).unbind(1)
    key = torch.rms_norm((gates.softmax(0) * values).sum(0), (dim,), norm.float(), 1e-6)
    return _error(ours, rotated(key, angles[ratio]))


def _queries() -> float:
    heads, weights = torch.randn(2, HEADS, HEAD_DIM), torch.randn(2, HEADS)
    heads, weights, angles = heads.bfloat16(), weights.bfloat16(), 7 * torch.rand(2, 32)
    codes, scales = queries.quantize_queries(
        torch.arange(2), heads, _cos_sin(angles), weights, 0.5
    )
    exact = rotated(heads.float(), angles[:, None]) * weights[..., None] * 0.5
    return _error(codes.float() * scales[..., None], exact)


def _indexer(top_k: int) -> Errors:
    """An error is the share of two rows' top-k that a way of scoring misses."""
    count = 3 * top_k
    keys, scales = torch.randn(count, HEAD_DIM).to(_FP8), 0.5 + torch.rand(count)
    heads, weights = torch.randn(2, HEADS, HEAD_DIM).to(_FP8), torch.randn(2, HEADS)
    pages = count // PAGE_KEYS
    fields = [each.view(torch.uint8).view(pages, -1) for each in (keys, scales)]
    cache = torch.cat(fields, 1).view(pages, PAGE_KEYS, -1)
    lengths, table = torch.full((2,), count).int(), torch.arange(pages).int()[None]
    batch = Batch(Size(1, 2, count, top_k), heads, weights, lengths, table, cache)
    products = (heads.float() @ keys.float().T).relu()
    best = ((products * weights[..., None]).sum(1) * scales).topk(top_k).indices
    tiling = plan_tiles(batch.size, 1 << 30)
    assert tiling is not None
    scorers: dict[str, Score] = {
        "paged": score_paged,
        "tiled": partial(score_tiled, tiling=tiling),
        "prefill": partial(gathered.score_gathered, gathered.gather_keys(batch)),
    }
    for name, score in scorers.items():
        scores, chosen = new_scores(batch), torch.full((2, top_k), -1).int()
        score(batch, scores)
        select(batch, scores, chosen)
        is_missed = (best[:, :, None] != chosen[:, None]).all(2)
        yield f"the {name} indexer's choice", float(is_missed.float().mean())
