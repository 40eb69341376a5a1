# SPDX-License-Identifier: Apache-2.0
"""The compile pass that puts our operators into the graphs of small steps.

It takes only what would be a kernel of its own, so it undoes no fusion of Inductor's.
vLLM's passes run first, and keep the norms that they fuse with an all-reduce.
"""

import inspect
import operator
import sys
from typing import Any

import torch
from torch import fx
from torch._guards import detect_fake_mode

from vllm.compilation.passes.fx_utils import is_func
from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass
from vllm.config import VllmConfig
from vllm.config.utils import Range
from vllm.model_executor.kernels.fusions import codegen, ops
from vllm.model_executor.kernels.fusions.eligibility import MAX_TOKENS, why_not_engine
from vllm.model_executor.kernels.fusions.launch import FP8, Rope
from vllm.overlay.device import current_device

aten, vllm_ir = torch.ops.aten, torch.ops.vllm_ir
_CAST = torch.ops.prims.convert_element_type.default
_RESHAPES = (aten.reshape.default, aten.view.default)
_VIEWS = (
    operator.getitem,
    *_RESHAPES,
    aten.split_with_sizes.default,
    aten.slice.Tensor,
)
_FP8_LIMIT = torch.finfo(FP8).max


def passes(config: VllmConfig) -> list[VllmInductorPass]:
    return [] if why_not_engine(config, current_device()) else [StepFusionPass(config)]


class StepFusionPass(VllmInductorPass):
    def is_applicable_for_range(self, compile_range: Range) -> bool:
        return bool(compile_range.end <= MAX_TOKENS)

    @VllmInductorPass.time_and_log
    def __call__(self, graph: fx.Graph) -> None:
        codegen.mark(graph)
        for node in list(graph.nodes):
            if is_func(node, vllm_ir.fused_add_rms_norm.default):
                _replace_norm(node, _outputs(node), *node.args)
            elif is_func(node, vllm_ir.rms_norm.default):
                # The Transformers backend, for one, adds the residual by itself.
                total, *others = node.args
                if terms := _inputs(total, aten.add.Tensor):
                    _replace_norm(total, {0: node, 1: total}, *terms[::-1], *others)
            elif is_func(node, vllm_ir.rotary_embedding.default):
                _replace_rope(node)

    def uuid(self) -> str:
        sources = map(inspect.getsource, (sys.modules[__name__], codegen, ops))
        return str(self.hash_source(*sources))


def _replace_norm(node: fx.Node, outputs: dict[int, fx.Node], *given: Any) -> None:
    """`given` is what `fused_add_rms_norm` would be."""
    x, residual, weight, epsilon, *variance_size = given
    weight, offset = _weight(weight)
    addends = _inputs(x, aten.add.Tensor) or [x]
    if (
        weight is None
        or any(variance_size)
        or len(outputs) == 0
        or not all(map(_is_stored, (*addends, residual)))
        or not _is_read_whole(outputs.get(0))
        or not ops.suits_norm(*_values((weight, *addends, residual)))
    ):
        return
    x, addend = [*addends, None][:2]
    arguments = x, addend, residual, weight, epsilon, offset
    _replace(node, torch.ops.vllm.step_norm.default, arguments, outputs)


def _replace_rope(node: fx.Node) -> None:
    positions, queries, keys, size, table, is_neox = node.args
    queries, query_weight, constants = _before_norm(queries, size)
    keys, key_weight, key_constants = _before_norm(keys, size)
    # Inductor would convert only the rows that it reads, and we the whole table.
    table = (_inputs(table, _CAST) or [table])[0]
    outputs, scale = _outputs(node), None
    if quantised := _quantisation(outputs.get(0)):
        outputs[0], scale = quantised
    tensors = positions, queries, keys, table, query_weight, key_weight, scale
    arguments = *tensors, size, is_neox, *constants
    if (
        constants == key_constants
        and table.op == "placeholder"
        and all(map(_is_stored, (positions, queries, keys)))
        and all(map(_is_read_whole, outputs.values()))
        and ops.suits_rope(Rope._make(_values(arguments)))
    ):
        _replace(node, torch.ops.vllm.step_rope.default, arguments, outputs)


def _replace(
    node: fx.Node, op: Any, arguments: tuple[Any, ...], outputs: dict[int, fx.Node]
) -> None:
    """vLLM's clean-up then removes what no longer has a use."""
    graph, values = node.graph, _values(arguments)
    with graph.inserting_before(node), detect_fake_mode(values):
        fused = graph.call_function(op, arguments)
        fused.meta["val"] = op(*values)
        for index, output in outputs.items():
            own = graph.call_function(operator.getitem, (fused, index))
            own.meta["val"] = fused.meta["val"][index]
            output.replace_all_uses_with(own)


def _weight(node: Any) -> tuple[fx.Node | None, float]:
    """A norm's parameter, and what is added to it. Gemma's add 1 in FP32."""
    offset = 0.0
    if (terms := _inputs(node, aten.add.Tensor)) and isinstance(terms[1], float | int):
        node, offset = (_inputs(terms[0], _CAST) or [None])[0], float(terms[1])
    is_parameter = isinstance(node, fx.Node) and node.op == "placeholder"
    return (node, offset) if is_parameter else (None, 0.0)


def _before_norm(
    node: fx.Node, size: int
) -> tuple[fx.Node, fx.Node | None, tuple[float, float]]:
    """The heads before their norm, its weight, and its epsilon and offset."""
    norm = (_inputs(node, *_RESHAPES) or [None])[0]
    if given := _inputs(norm, vllm_ir.rms_norm.default):
        heads, (weight, offset) = _inputs(given[0], *_RESHAPES), _weight(given[1])
        if (
            heads
            and weight is not None
            and not any(given[3:])
            and _values(given)[0].shape[-1] == size
            and _values(heads)[0].shape == node.meta["val"].shape
        ):
            return heads[0], weight, (given[2], offset)
    return node, None, (0.0, 0.0)


def _quantisation(node: fx.Node | None) -> tuple[fx.Node, fx.Node] | None:
    """If all that happens to it is vLLM's static FP8: the result, and the scale."""
    steps = (
        (_CAST, torch.float32),
        (aten.mul.Tensor, None),
        (aten.clamp_min.default, -_FP8_LIMIT),
        (aten.clamp_max.default, _FP8_LIMIT),
        (_CAST, FP8),
    )
    scale = None
    for target, constant in steps:
        if node is None or len(node.users) != 1:
            return None
        (user,) = node.users
        given = _inputs(user, target)
        if not given or given[0] is not node or constant not in (None, given[1]):
            return None
        if constant is None:
            scale = (_inputs(given[1], aten.reciprocal.default) or [None])[0]
        node = user
    return (node, scale) if node and scale and scale.op == "placeholder" else None


def _inputs(node: Any, *targets: Any) -> list[Any]:
    """The arguments of a plain call of one of these. Otherwise there are none."""
    is_call = isinstance(node, fx.Node) and node.target in targets and not node.kwargs
    return list(node.args) if is_call else []


def _outputs(node: fx.Node) -> dict[int, fx.Node]:
    """Of a call that returns a tuple. There are none unless each is taken out once."""
    found = {
        _inputs(n, operator.getitem)[1]: n
        for n in node.users
        if n.target is operator.getitem
    }
    return found if len(found) == len(node.users) else {}


def _values(arguments: Any) -> Any:
    return fx.map_arg(arguments, lambda node: node.meta["val"])


def _is_opaque(node: fx.Node) -> bool:
    """Whether Inductor fuses nothing into it."""
    if node.op != "call_function" or node.target in (
        aten.mm.default,
        aten.addmm.default,
    ):
        return True
    return getattr(node.target, "namespace", "aten") not in ("aten", "prims", "vllm_ir")


def _is_stored(node: Any) -> bool:
    """Whether it is in memory in any case."""
    if given := _inputs(node, *_VIEWS):
        return _is_stored(given[0])
    return isinstance(node, fx.Node) and _is_opaque(node)


def _is_read_whole(node: fx.Node | None) -> bool:
    """Whether it has to be stored in any case, and nothing more is done in passing."""
    return node is not None and all(
        _is_read_whole(user) if user.target in _VIEWS else _is_opaque(user)
        for user in node.users
    )
