# SPDX-License-Identifier: Apache-2.0
"""Large tensors that take no memory and no time, so that any model can be built.

They have the shapes, types and strides of real ones, and read as zeros. Small tensors
are computed as usual, because vLLM reads some of them back.
"""

import math
import mmap
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_LARGE = 1 << 18
_MAP_NORESERVE = 0x4000


class Hollow(TorchDispatchMode):
    def __torch_dispatch__(
        self, operator: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        if _is_computed(operator, arguments, options):
            return operator(*arguments, **options)
        schema = operator._schema
        if not schema.returns:
            return None
        if len(schema.returns) == 1 and schema.returns[0].alias_info:
            return options.get("out", arguments[0])
        if operator is torch.ops.aten.equal.default:
            return True
        arguments, options = tree_map_only(torch.Tensor, _shape, (arguments, options))
        if any(each.name == "device" for each in schema.arguments if each.kwarg_only):
            options["device"] = "meta"
        return tree_map_only(torch.Tensor, _unbacked, operator(*arguments, **options))


def _is_computed(operator: Any, arguments: Any, options: dict[str, Any]) -> bool:
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return True
    leaves = tree_leaves((arguments, options))
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    if any(each.is_meta for each in tensors) or str(options.get("device")) == "meta":
        return True
    if operator.namespace.startswith(("_C", "_moe_C")):  # vLLM's CUDA binaries.
        return not tensors
    if operator.namespace != "aten":  # Written in Python, in operators of torch's.
        return True
    sizes = [each.numel() for each in tensors]
    for declared, value in zip(operator._schema.arguments, arguments, strict=False):
        if declared.name == "size":
            sizes.append(math.prod(value))
    return max(sizes, default=0) < _LARGE


def _shape(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(
        like.shape, like.stride(), dtype=like.dtype, device="meta"
    )


def _unbacked(like: torch.Tensor) -> torch.Tensor:
    """Linux gives a mapping no memory until something writes to it."""
    result = torch.empty(0, dtype=like.dtype, device="cpu")
    if like.numel() < _LARGE:
        return result.new_zeros(like.shape)
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    pages = mmap.mmap(-1, like.untyped_storage().nbytes(), flags)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return result.set_(storage, 0, like.shape, like.stride())
