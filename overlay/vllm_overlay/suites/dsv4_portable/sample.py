# SPDX-License-Identifier: Apache-2.0
"""A small seeded DeepSeek-V4 checkpoint, in the released one's names and formats.

Its attention is that of one V4-Flash rank in four. Every kind of layer counts in its
output, so a wrong key or value shows in the log-probabilities.
"""

import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from vllm_overlay.harness import fp8
from vllm_overlay.suites.deepseek_v4 import model

_RATIOS = (0, 4, 128)
_HEADS, _GROUPS, _EXPERTS, _INNER = 16, 2, 8, 256
_HIDDEN, _RANK, _STREAMS = 4096, 1024, 4
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
# Attention averages hundreds of random values. This makes its sum count again.
_ATTENTION_GAIN = 8
# Makes the keys that the indexer selects outweigh the window's.
_KEY_GAIN = 1.5
# A tensor's name, its format, its shape, and the size of what it adds or multiplies by.
_Entry = tuple[str, str, tuple[int, ...], float]


def write_checkpoint(
    directory: Path,
    quantized: bool = True,
    negate: str | None = None,
    seed: int = 0,
    **config: Any,
) -> None:
    """Unless `quantized`, the same values are in BF16, which holds them exactly.

    `negate` makes it a wrong model: tensors with that in their name change sign.
    """
    config |= {
        "num_attention_heads": _HEADS,
        "o_groups": _GROUPS,
        "n_routed_experts": _EXPERTS,
        "moe_intermediate_size": _INNER,
        "num_hash_layers": 1,
        "expert_dtype": "fp4",
    }
    if not quantized:
        config["quantization_config"] = None
    model.write_config(directory, _RATIOS, **config)
    tensors = {}
    for name, kind, shape, size in _model():
        random = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
        if kind in _QUANTIZED:
            codes, scales, values = _QUANTIZED[kind](shape, size, random)
            tensors[f"{name}.weight"] = codes if quantized else values.bfloat16()
            if quantized:
                tensors[f"{name}.scale"] = scales.to(torch.float8_e8m0fnu)
        else:
            values = _plain(kind, shape, size, random)
            tensors[name] = -values if negate and negate in name else values
    save_file(tensors, directory / "model.safetensors")


def _model() -> Iterator[_Entry]:
    yield "embed.weight", "bf16", (model.VOCABULARY, _HIDDEN), _HIDDEN**0.5
    yield "head.weight", "bf16", (model.VOCABULARY, _HIDDEN), 1
    for number, ratio in enumerate(_RATIOS):
        yield from _within(f"layers.{number}.", _layer(ratio, hashed=number == 0))
    yield from _end()
    yield from _within("mtp.0.", _layer(0, hashed=False))
    yield from _within("mtp.0.", _end())
    for source in "eh":
        yield f"mtp.0.{source}norm.weight", "norm", (_HIDDEN,), 1
        yield f"mtp.0.{source}_proj", "fp8", (_HIDDEN, _HIDDEN), 1


def _within(prefix: str, entries: Iterator[_Entry]) -> Iterator[_Entry]:
    return ((prefix + name, kind, shape, size) for name, kind, shape, size in entries)


def _end() -> Iterator[_Entry]:
    yield from _mixer("head", _STREAMS, scales=1)
    yield "norm.weight", "norm", (_HIDDEN,), 1


def _mixer(name: str, outputs: int, scales: int) -> Iterator[_Entry]:
    yield f"hc_{name}_fn", "fp32", (outputs, _STREAMS * _HIDDEN), 1
    yield f"hc_{name}_base", "fp32", (outputs,), 1
    yield f"hc_{name}_scale", "fp32", (scales,), 0.5


def _layer(ratio: int, hashed: bool) -> Iterator[_Entry]:
    for name, part in (("attn", _attention(ratio)), ("ffn", _experts(hashed))):
        yield from _mixer(name, _STREAMS * (_STREAMS + 2), scales=3)
        yield f"{name}_norm.weight", "norm", (_HIDDEN,), 1
        yield from _within(f"{name}.", part)


def _attention(ratio: int) -> Iterator[_Entry]:
    yield "attn_sink", "fp32", (_HEADS,), 1
    yield "wq_a", "fp8", (_RANK, _HIDDEN), 1
    yield "q_norm.weight", "norm", (_RANK,), 1
    yield "wq_b", "fp8", (_HEADS * 512, _RANK), 1
    yield "wkv", "fp8", (512, _HIDDEN), 1
    yield "kv_norm.weight", "norm", (512,), 1
    yield "wo_a", "fp8", (_GROUPS * _RANK, _HEADS * 512 // _GROUPS), 1
    yield "wo_b", "fp8", (_HIDDEN, _GROUPS * _RANK), _ATTENTION_GAIN
    if ratio:
        yield from _within("compressor.", _compressor(ratio, 512))
    if ratio == 4:
        yield from _within("indexer.compressor.", _compressor(ratio, 128))
        yield "indexer.wq_b", "fp8", (64 * 128, _RANK), 1
        yield "indexer.weights_proj.weight", "bf16", (64, _HIDDEN), 1


def _compressor(ratio: int, dim: int) -> Iterator[_Entry]:
    width = 2 * dim if ratio == 4 else dim
    yield "ape", "fp32", (ratio, width), width**0.5
    yield "wkv.weight", "bf16", (width, _HIDDEN), 1
    yield "wgate.weight", "bf16", (width, _HIDDEN), 1
    yield "norm.weight", "norm", (dim,), _KEY_GAIN if ratio == 4 else 1


def _experts(hashed: bool) -> Iterator[_Entry]:
    yield "gate.weight", "bf16", (_EXPERTS, _HIDDEN), 1
    if hashed:
        yield "gate.tid2eid", "experts", (model.VOCABULARY, 6), 1
    else:
        yield "gate.bias", "fp32", (_EXPERTS,), 1
    routed = [(f"experts.{number}", "fp4") for number in range(_EXPERTS)]
    for name, kind in (*routed, ("shared_experts", "fp8")):
        yield f"{name}.w1", kind, (_INNER, _HIDDEN), 1
        yield f"{name}.w3", kind, (_INNER, _HIDDEN), 1
        yield f"{name}.w2", kind, (_HIDDEN, _INNER), 1


def _plain(
    kind: str, shape: tuple[int, ...], size: float, random: torch.Generator
) -> torch.Tensor:
    if kind == "experts":
        order = torch.rand(shape[0], _EXPERTS, generator=random).argsort()
        return order[:, : shape[1]].contiguous()
    values = torch.randn(shape, generator=random)
    if kind == "norm":
        return (size + values / 8).bfloat16()
    values *= size / shape[-1] ** 0.5 if len(shape) > 1 else size
    return values.bfloat16() if kind == "bf16" else values


def _fp8(
    shape: tuple[int, ...], gain: float, random: torch.Generator
) -> tuple[torch.Tensor, ...]:
    codes, scales = fp8.random_weight(shape, random, gain)
    scales = _powers_of_two(scales)
    return codes, scales, fp8.dequantize(codes, scales)


def _fp4(
    shape: tuple[int, ...], gain: float, random: torch.Generator
) -> tuple[torch.Tensor, ...]:
    """Two values a byte, the first in the low bits, and a scale for each 32."""
    rows, columns = shape
    codes = torch.randint(16, shape, generator=random)
    spread = 0.5 + torch.rand(rows, columns // 32, generator=random)
    scales = _powers_of_two(spread * gain / 3 / columns**0.5)
    values = torch.tensor(_E2M1)[codes] * scales.repeat_interleave(32, 1)
    return (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8), scales, values


def _powers_of_two(scales: torch.Tensor) -> torch.Tensor:
    return scales.log2().round().exp2()


_QUANTIZED = {"fp8": _fp8, "fp4": _fp4}
