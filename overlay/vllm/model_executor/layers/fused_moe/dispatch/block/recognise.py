# SPDX-License-Identifier: Apache-2.0
"""Which parts of a layer the block kernels compute, and why not the others."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import torch

from vllm.model_executor.kernels.gemv.layouts import STEP
from vllm.model_executor.kernels.gemv.matrix import Matrix
from vllm.model_executor.layers.fused_moe.dispatch.block.experts import (
    BACKENDS,
    METHODS,
    backend_of,
    routed_mlp,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.parts import (
    Mlp,
    Parts,
    Router,
    RouterKind,
    Scoring,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.router import (
    gate_weights,
    known_router,
)
from vllm.model_executor.layers.fused_moe.dispatch.block.shared import shared_mlp
from vllm.model_executor.layers.fused_moe.dispatch.block.source import GATE_ROWS
from vllm.model_executor.layers.fused_moe.dispatch.bypassed import (
    kernel_parts,
    module_parts,
)
from vllm.model_executor.layers.fused_moe.dispatch.eligibility import (
    NO_EXPERT_PARALLELISM,
    other_backend,
    uneven,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
    MoEPrepareAndFinalizeNoDPEPMonolithic,
)
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.overlay.reasons import (
    NOT_16_BIT,
    Checks,
    Unsupported,
    predicate,
    refuse_for,
    refuse_if,
    unless,
)
from vllm.overlay.watch import Members, defined_by, why_altered

_Part = TypeVar("_Part")
_LOCAL = (MoEPrepareAndFinalizeNoDPEPModular, MoEPrepareAndFinalizeNoDPEPMonolithic)
_CALLS_OF_A_METHOD = "apply", "apply_monolithic", "forward_native", "forward_cuda"
# A warp holds all of a token's scores, and a lane one of its choices.
_MAX_EXPERTS, _MAX_TOP_K = 1024, 32
# What `MoERunner._forward_impl` calls after it has offered a call to the block.
_STAGES = (
    *("_sequence_parallel_context", "_maybe_dispatch", "_apply_quant_method"),
    *("_maybe_apply_shared_experts", "_maybe_combine"),
)


def bypassed(runner: MoERunner) -> Iterator[object]:
    """All that `recognise` reads, and that a block may stand in for."""
    yield runner
    yield runner.moe_config
    for module in runner.children():
        yield from module_parts(module)
    if kernel := getattr(runner.routed_experts.quant_method, "moe_kernel", None):
        yield from kernel_parts(kernel)


@predicate
def why_not_layer(runner: MoERunner) -> Checks:
    config, layer = runner.moe_config, runner.routed_experts
    yield type(runner) is not MoERunner, f"the runner is a {type(runner).__name__}"
    yield (
        any(
            getattr(type(layer), name) is not getattr(RoutedExperts, name)
            for name in ("forward_modular", "forward_monolithic")
        ),
        f"the experts are {type(layer).__name__}",
    )
    kernel = getattr(layer.quant_method, "moe_kernel", None)
    yield kernel is None, other_backend(type(layer.quant_method))
    assert kernel is not None
    experts = kernel.fused_experts
    yield backend_of(experts) not in BACKENDS, other_backend(type(experts))
    yield (
        not defined_by(layer.quant_method, *_CALLS_OF_A_METHOD) <= METHODS,
        other_backend(type(layer.quant_method)),
    )
    yield layer.routing_sink is not None, "the routes are recorded"
    stages = Members(runner, _STAGES), *module_parts(layer), *kernel_parts(kernel)
    yield unless(why_altered(stages))
    yield (
        type(kernel.prepare_finalize) not in _LOCAL
        or config.is_sequence_parallel
        or config.dp_size * config.pcp_size > 1,
        "tokens move between ranks",
        NO_EXPERT_PARALLELISM,
    )
    yield (
        config.in_dtype not in (torch.bfloat16, torch.float16),
        NOT_16_BIT,
    )
    yield layer.apply_router_weight_on_input, "router weights apply to the input"
    yield (
        config.use_deferred_moe_finalize
        or getattr(experts, "defer_finalize", False)
        or getattr(experts, "post_gemm2_hook", None) is not None,
        "the model sums the experts itself",
    )
    yield (
        runner._fse_fuse_gate or getattr(runner.router, "num_fused_shared_experts", 0),
        "the shared expert is among the routed ones",
    )
    yield layer.quant_method.has_unpadded_output, "the backend trims its output"
    yield (
        config.num_experts > _MAX_EXPERTS or config.experts_per_token > _MAX_TOP_K,
        f"there are over {_MAX_EXPERTS} experts, or top-k is over {_MAX_TOP_K}",
    )


def recognise(runner: MoERunner) -> tuple[Parts, dict[str, str]]:
    """Also return why vLLM keeps a part, by its name. Raises `Unsupported`."""
    refuse_for(why_not_layer(runner))
    config, layer = runner.moe_config, runner.routed_experts
    dtype, hidden = config.in_dtype, config.hidden_dim
    routed = routed_mlp(layer, layer.quant_method.moe_kernel.fused_experts)
    _check_sizes(routed, hidden)
    expert_map = layer.expert_map
    refuse_if(
        expert_map is not None and expert_map.dtype != torch.int32,
        "the expert map is not INT32",
    )
    left: dict[str, str] = {}

    def optional(name: str, find: Callable[[], _Part]) -> _Part | None:
        try:
            return find()
        except Unsupported as refusal:
            left[name] = refusal.reason
            return None

    given = RouterKind(
        config.num_experts, config.experts_per_token, logit=_logit_dtype(runner)
    )
    router = optional("top-k", lambda: known_router(runner.router, given))
    if runner.is_monolithic:
        router = _as_triton_kernels(router, left)
    gate = None
    if router and runner.gate is not None:
        gate = optional(
            "router's GEMM", lambda: gate_weights(runner.gate, dtype, GATE_ROWS)
        )
    shared, shared_gate = None, None
    if runner.shared_experts is not None:
        found = optional("shared expert", lambda: _shared(runner))
        shared, shared_gate = found or (None, None)
    router = router or Router(given)
    parts = Parts(dtype, hidden, router, routed, gate, shared, shared_gate, expert_map)
    refuse_if(
        gate and gate.stored.layout.columns != hidden, "the router's input is narrower"
    )
    return parts, left


def _logit_dtype(runner: MoERunner) -> torch.dtype:
    config = runner.moe_config
    if runner.gate is None:
        return config.router_logits_dtype or config.in_dtype
    return getattr(runner.gate, "out_dtype", None) or config.in_dtype


def _as_triton_kernels(router: Router | None, left: dict[str, str]) -> Router:
    """That backend routes for itself, and compares the logits."""
    if router is None:
        raise Unsupported(left["top-k"])
    refuse_if(
        router.kind.scoring != Scoring.SOFTMAX or not router.kind.renormalizes,
        "triton_kernels does not renormalise",
    )
    return replace(router, kind=replace(router.kind, scoring=Scoring.LOGIT))


def _shared(runner: MoERunner) -> tuple[Mlp, Matrix | None]:
    refuse_if(runner.routed_input_transform is not None, "it has another input")
    refuse_for(why_altered([runner.shared_experts]))
    mlp, gate = shared_mlp(runner.shared_experts._layer, runner.moe_config.in_dtype)
    _check_sizes(mlp, runner.moe_config.hidden_dim)
    return mlp, gate


def _check_sizes(mlp: Mlp, hidden: int) -> None:
    refuse_if(mlp.width % STEP or hidden % STEP, uneven(STEP))
    up, down = mlp.up.stored.layout, mlp.down.stored.layout
    # Humming pads the ends of rows and columns, and Marlin's padding is in the width.
    # Other padding moves the up rows.
    refuse_if(
        up.rows < mlp.kind.up_rows
        or up.columns < hidden
        or down.rows < hidden
        or down.columns < mlp.width
        or (up.bits > 4 and (up.rows, up.columns) != (mlp.kind.up_rows, hidden)),
        "the weights are padded",
    )
