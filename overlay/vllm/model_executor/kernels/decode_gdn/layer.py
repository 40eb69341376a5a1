# SPDX-License-Identifier: Apache-2.0
"""What a patched layer calls for all but its output projection."""

from collections.abc import Iterator
from typing import Any

import torch

from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.model_executor.kernels.decode_gdn.launch import SIZE, TAPS, Gdn, Step, Weights
from vllm.model_executor.kernels.gemv.linear import is_unquantized
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.overlay.paths.decode_gdn import PATH
from vllm.overlay.reasons import Checks, predicate, refuse_for, unless
from vllm.overlay.watch import Members, Verdict, defined_by, why_altered

# By name, since other models should not have to import it.
_LAYER = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention"  # noqa: E501
_SKIPPED = ("_forward_core", "_forward_core_decode_non_spec", "_output_projection")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def weights_of(layer: Any) -> Weights:
    norm = layer.norm
    return Weights(
        layer.conv1d.weight,
        layer.in_proj_ba.weight,
        layer.A_log,
        layer.dt_bias,
        norm.weight,
        norm.eps,
    )


def recognise(layer: Any) -> Gdn:
    refuse_for(_why_not_layer(layer))
    return Gdn(
        layer.conv1d.weight.dtype,
        layer.hidden_size,
        layer.num_k_heads // layer.tp_size,
        layer.num_v_heads // layer.tp_size,
        layer.get_state_dtype()[1],
        layer.dt_bias.dtype,
        layer.norm.weight.dtype,
        layer.norm.activation != "sigmoid",
    )


def _skipped(layer: Any) -> Iterator[object]:
    yield Members(layer, _SKIPPED)
    yield from (
        layer.norm,
        layer.conv1d,
        layer.in_proj_ba,
        layer.in_proj_ba.quant_method,
    )


@predicate
def _why_not_layer(layer: Any) -> Checks:
    yield defined_by(layer, *_SKIPPED) != {_LAYER}, "the layer's class is not known"
    yield unless(why_altered(_skipped(layer)))
    norm, gates = layer.norm, layer.in_proj_ba
    yield (
        not is_unquantized(gates)
        or gates.bias is not None
        or gates.weight.shape
        != (2 * layer.num_v_heads // layer.tp_size, layer.hidden_size)
        or layer.hidden_size % 8,
        "its gates' projection is quantised or not split among the ranks",
    )
    yield layer.use_replayssm, "ReplaySSM is enabled", "Leave out --use-replayssm."
    yield not layer.enable_packed_recurrent_decode, "vLLM's packed decode is off"
    yield layer.gqa_interleaved_layout, "its heads are interleaved"
    yield (
        (layer.head_k_dim, layer.head_v_dim) != (SIZE, SIZE)
        or layer.num_v_heads % layer.num_k_heads,
        f"its heads are not groups of size {SIZE}",
    )
    yield (
        layer.conv_kernel_size != TAPS
        or layer.conv1d.bias is not None
        or layer.activation not in ("silu", "swish"),
        f"its convolution is not of {TAPS} tokens, with SiLU and no bias",
    )
    yield (
        type(norm) is not RMSNormGated
        or not norm.norm_before_gate
        or norm.group_size is not None
        or norm.activation not in ("silu", "swish", "sigmoid"),
        "its gated norm is not known",
    )
    weights, (window, state) = weights_of(layer), layer.get_state_dtype()[:2]
    yield (
        weights.taps.dtype not in _FLOATS[:2]
        or not window == weights.taps.dtype == weights.gates.dtype
        or state not in _FLOATS
        or weights.decay_logs.dtype != torch.float32
        or not all(n.dtype in _FLOATS and n.is_contiguous() for n in weights[:5]),
        "its weights or states have another dtype",
    )


class FusedDecode:
    def __init__(self, layer: Any, kernel: Gdn, sizes: range) -> None:
        self.layer, self.kernel, self.sizes = layer, kernel, sizes
        self._readers = kernel.new_readers(layer.A_log.device)
        self._verdict = Verdict(lambda: _skipped(layer), lambda: _why_not_layer(layer))

    def __call__(self, hidden: torch.Tensor, quantised: object) -> torch.Tensor | None:
        """None leaves the call to stock. `quantised` may be the projection's input."""
        if torch.compiler.is_compiling() or len(hidden) not in self.sizes:
            return None
        context, layer = get_forward_context(), self.layer
        every = context.attn_metadata
        batch = every.get(layer.prefix) if isinstance(every, dict) else None
        if (
            # Such a graph also serves other batches, and breaks at vLLM's own operator.
            context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE
            or batch is None
            or batch.spec_sequence_masks is not None
            or batch.num_prefills
            or not batch.num_decodes
        ):
            return None
        if reason := self._verdict.reason():
            PATH.report("stock in a call", reason, of=self.kernel)
            return None
        windows, states = layer.kv_cache[:2]
        windows = windows if is_conv_state_dim_first() else windows.mT
        slots = batch.non_spec_state_indices_tensor[: batch.num_actual_tokens]
        if not self.kernel.reads(hidden, slots, windows, states):
            return None
        projected, _ = layer.in_proj_qkvz(hidden if quantised is None else quantised)
        PATH.count("gdn")
        step = Step(hidden, projected.contiguous(), slots, windows, states)
        return self.kernel(weights_of(layer), step, self._readers)
