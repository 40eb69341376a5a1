# SPDX-License-Identifier: Apache-2.0
"""IBM's Granite 3.1 1B-A400M, as published or rounded to the nearest FP8 or INT4."""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from tests.integration import trained
from vllm_overlay.harness import models

_BLOCK = 128


def _fp8(weight):
    blocks = weight.unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK))
    scales = blocks.abs().amax((1, 3)).clamp(min=1e-9) / 448
    values = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
    return {"weight": values.view(weight.shape), "weight_scale_inv": scales}


def _fp8_rows(weight):
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-9) / 448
    return {"weight": (weight / scales).to(torch.float8_e4m3fn), "weight_scale": scales}


def _int4(group_size, weight):
    groups = weight.unflatten(1, (-1, group_size))
    scales = (groups.abs().amax(2).clamp(min=1e-9) / 7.5).bfloat16()
    codes = ((groups / scales[..., None]).round().clamp(-8, 7) + 8).byte().flatten(1)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    shape = torch.tensor(weight.shape)
    return {"weight_packed": packed, "weight_scale": scales, "weight_shape": shape}


_UNQUANTIZED = {"ignore": ["lm_head", "re:.*gate$"]}
FORMATS = {
    "bf16": None,
    "fp8-block": (_fp8, models.FP8),
    "fp8-channel": (_fp8_rows, models.FP8_ROWS | _UNQUANTIZED),
    "int4": (partial(_int4, 128), models.int4_except(128) | _UNQUANTIZED),
    "int4-g32": (partial(_int4, 32), models.int4_except(32) | _UNQUANTIZED),
}


def write(directory, format):
    *small, weights = trained.files_of(trained.GRANITE)
    for path in small:
        shutil.copyfile(path, directory / path.name)
    if FORMATS[format] is None:
        return (directory / "model.safetensors").symlink_to(weights)
    quantize, section = FORMATS[format]
    tensors = {}
    for name, tensor in load_file(weights).items():
        matrices = _matrices(name, tensor)
        for prefix, matrix in matrices.items():
            tensors |= {f"{prefix}.{n}": t for n, t in quantize(matrix.float()).items()}
        if not matrices:
            tensors[name] = tensor
    save_file(tensors, directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text())
    config["quantization_config"] = section
    (directory / "config.json").write_text(json.dumps(config))


def _matrices(name, tensor):
    """Those to quantise. The checkpoint stacks the experts and their two halves."""
    if found := re.fullmatch(r"(.*)\.(in|out)put_linear\.weight", name):
        parts = ("gate_proj", "up_proj") if found[2] == "in" else ("down_proj",)
        return {
            f"{found[1]}.experts.{number}.{part}": matrix
            for number, expert in enumerate(tensor)
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
        }
    return {name.removesuffix(".weight"): tensor} if "self_attn" in name else {}
