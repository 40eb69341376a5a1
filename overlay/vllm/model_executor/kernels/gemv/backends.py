# SPDX-License-Identifier: Apache-2.0
"""Recognise the tensors that each kind of backend leaves after loading."""

from typing import Any

import torch

from vllm.model_executor.kernels.gemv import layouts
from vllm.model_executor.kernels.gemv.layouts import Tensors
from vllm.model_executor.kernels.gemv.matrix import Matrix, Stored, per_row
from vllm.overlay.reasons import Unsupported, refuse_if
from vllm.scalar_type import scalar_types

_E8M0 = torch.float8_e8m0fnu
_FP4 = scalar_types.float4_e2m1f.id
_FOUR_BITS = (_FP4, scalar_types.uint4.id, scalar_types.uint4b8.id)


def row_major(
    weight: torch.Tensor,
    dtype: torch.dtype,
    scales: torch.Tensor | None = None,
    block: list[int] | None = None,
    biases: torch.Tensor | None = None,
) -> Matrix:
    """A checkpoint's own layout, of one matrix or of a stack."""
    refuse_if(weight.ndim not in (2, 3), "the weights are repacked")
    rows, columns = weight.shape[-2:]
    count = len(weight) if weight.ndim == 3 else 1
    layout: layouts.Layout
    if weight.dtype == dtype and scales is None:
        layout = layouts.Unquantized(rows, columns, dtype)
        tensors = Tensors(weight, biases=biases)
    elif weight.dtype != torch.float8_e4m3fn or scales is None:
        raise Unsupported(f"the weights are {weight.dtype}")
    elif block:
        refuse_if(block not in ([64, 64], [128, 128]), f"the block shape is {block}")
        scale = _E8M0 if scales.dtype == torch.uint8 else scales.dtype
        refuse_if(scale not in (torch.float32, _E8M0), f"the scales are {scale}")
        layout = layouts.Fp8(rows, columns, block[0], scale)
        tensors = Tensors(weight, scales, biases=biases)
    else:
        layout = layouts.Fp8(rows, columns)
        tensors = Tensors(weight, row_scales=scales, biases=biases)
    extras = (per_row(each, rows, count) for each in tensors[3:])
    return Matrix(Stored(layout, *extras), tensors, count)


def triton_kernels(weight: Any, scales: Any, biases: torch.Tensor | None) -> Matrix:
    """Both are tensors of triton_kernels, whose storage is transposed."""
    value_layout, scale_layout = weight.storage.layout, scales.storage.layout
    refuse_if(
        (value_layout.name, scale_layout.name) != ("HOPPER_VALUE", "HOPPER_SCALE")
        or (value_layout.mma_version, scale_layout.num_warps) != (3, 8),
        "triton_kernels swizzled the weights in another way",
    )
    values = weight.storage.data.mT
    count, rows, columns = len(values), 4 * values.shape[1], values.shape[2] // 2
    stored = Stored(layouts.SwizzledMxfp4(rows, columns), None, per_row(biases, rows))
    return Matrix(stored, Tensors(values, scales.storage.data.mT, biases=biases), count)


def humming(config: Any, tensors: Tensors, dtype: torch.dtype) -> Matrix:
    """`config` is Humming's `LayerConfig`."""
    from humming.dtypes import torch_dtype_map

    weights, activations = str(config.b_dtype), str(config.a_dtype)
    rows, columns, group = (
        config.shape_n,
        config.shape_k,
        config.weight_scale_group_size,
    )
    scale = torch_dtype_map.get(config.bs_dtype)
    unknown = (
        f"Humming has {weights} weights with {config.bs_dtype} scales in groups of "
        f"{group}, for {activations} activations"
    )
    refuse_if(
        not config.is_group_weight_scale
        or config.is_fp_zero_point
        or config.use_native_dequant
        or config.use_flat_weight
        or config.use_raw_weight,
        unknown,
    )
    layout: layouts.Layout
    if config.use_fused_e8m0_scale:
        refuse_if(
            (activations, group) != ("float8e4m3", 32)
            or not config.use_packed_k_layout,
            unknown,
        )
        layout = layouts.HummingForFp8(rows, columns)
    else:
        nibbles = {
            ("uint4", False): "kOffsetBy8",
            ("uint4", True): "kZeroPoints",
            ("float4e0m3", False): "kSignAndSize",
            ("float4e2m1", False): "kE2m1",
        }.get((weights, config.has_zero_point))
        # For FP16, Humming shifts E8M0 scales.
        scales = dtype, torch.float8_e4m3fn, _E8M0 if dtype == torch.bfloat16 else dtype
        if nibbles is None or config.a_dtype.num_bits != 16 or scale not in scales:
            raise Unsupported(unknown)
        refuse_if(group < 16 or group & group - 1, unknown)
        layout = layouts.Humming(rows, columns, nibbles, group, scale)
    count = max(config.num_experts, 1)
    extras = (per_row(each, rows, count, humming=True) for each in tensors[3:])
    return Matrix(Stored(layout, *extras), tensors, count)


def marlin(tensors: Tensors, is_fp4: bool, dtype: torch.dtype) -> Matrix:
    """A stack of 4-bit matrices."""
    values, scales = tensors.values, tensors.scales
    assert scales is not None
    count, rows, columns = len(values), values.shape[2] // 2, values.shape[1] * 16
    group = columns // scales.shape[1]
    # Marlin orders such scales in another way.
    refuse_if(group == columns, "Marlin has one scale for a whole row")
    known = (_E8M0, torch.float8_e4m3fn) if is_fp4 else (dtype,)
    refuse_if(
        scales.dtype not in known or group < 16 or group & group - 1,
        f"Marlin has {scales.dtype} scales in groups of {group}",
    )
    nibbles = "kOffsetBy8" if tensors.zero_points is None else "kZeroPoints"
    layout = layouts.Marlin(
        rows, columns, "kE2m1" if is_fp4 else nibbles, group, scales.dtype
    )
    second = None
    if layout.format == "nvfp4":
        second = layouts.MarlinSecondScale(torch.float32, 1, activations=dtype)
    biases = per_row(tensors.biases, rows, count, humming=True)
    return Matrix(Stored(layout, second, biases), tensors, count)


def marlin_linear(tensors: Tensors, type_id: int, dtype: torch.dtype) -> Matrix:
    """One matrix, whose zero points are empty if it has none."""
    refuse_if(type_id not in _FOUR_BITS, "Marlin has 8-bit weights")
    stack = (None if t is None or not t.numel() else t[None] for t in tensors)
    return marlin(Tensors._make(stack), type_id == _FP4, dtype)


def machete(tensors: Tensors, dtype: torch.dtype) -> Matrix:
    """One 4-bit matrix. Its tensors keep the shapes that they had before repacking."""
    values, scales = tensors.values, tensors.scales
    assert scales is not None
    rows, columns = values.shape[1], 8 * len(values)
    group = columns // len(scales)
    refuse_if(
        scales.dtype != dtype or group not in (64, 128),
        f"Machete has {scales.dtype} scales in groups of {group}",
    )
    layout = layouts.Machete(
        rows, columns, group, dtype, tensors.zero_points is not None
    )
    return Matrix(Stored(layout, None, per_row(tensors.biases, rows)), tensors)
