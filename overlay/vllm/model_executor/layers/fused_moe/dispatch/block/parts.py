# SPDX-License-Identifier: Apache-2.0
"""The parts of a MoE block, as values. Layers with equal `Kind`s share kernels."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import torch

from vllm.model_executor.kernels.gemv.matrix import Matrix, Stored
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape

EVERY_SIZE = range(1, 65)


class Pairing(Enum):
    """Where the gate and up rows of the first projection are."""

    GATE_FIRST = "kGateFirst"
    UP_FIRST = "kUpFirst"
    UP_FIRST_BY_32 = "kUpFirstBy32"
    INTERLEAVED = "kInterleaved"
    NO_GATE = "kNoGate"


class Function(Enum):
    SILU = "kSilu"
    GELU = "kGelu"
    GELU_TANH = "kGeluTanh"
    RELU2 = "kRelu2"


class Scoring(Enum):
    GIVEN = "kGiven"  # vLLM's router runs, and gives its choices.
    SOFTMAX = "kSoftmax"
    LOGIT = "kLogit"  # The top logits, and then their softmax.
    SIGMOID = "kSigmoid"
    SIGMOID_BY_TANH = "kSigmoidByTanh"
    SQRT_SOFTPLUS = "kSqrtSoftplus"


@dataclass(frozen=True)
class Activation:
    """function(gate) * (up + beta), or with no gate function(up).

    A `limit` that is not 0 clamps both first. SiLU is x * sigmoid(alpha * x).
    """

    function: Function = Function.SILU
    limit: float = 0.0
    alpha: float = 1.0
    beta: float = 0.0


@dataclass(frozen=True)
class MlpKind:
    width: int
    up: Stored
    down: Stored
    pairing: Pairing
    activation: Activation

    @property
    def up_rows(self) -> int:
        return self.width if self.pairing == Pairing.NO_GATE else 2 * self.width


@dataclass(frozen=True)
class RouterKind:
    # Over all ranks.
    experts: int
    top_k: int
    scoring: Scoring = Scoring.GIVEN
    renormalizes: bool = False
    factor: float = 1.0
    has_bias: bool = False
    groups: int = 1
    top_groups: int = 1
    is_hashed: bool = False
    logit: torch.dtype = torch.float32
    # Of vLLM's choices, or of the hash table.
    id: torch.dtype = torch.int32


@dataclass(frozen=True)
class Kind:
    dtype: torch.dtype
    hidden: int
    # On this rank.
    experts: int
    router: RouterKind
    routed: MlpKind
    # Without one of these, vLLM computes that part, if the layer has it.
    gate: Stored | None = None
    shared: MlpKind | None = None
    shared_gate: Stored | None = None

    @property
    def format(self) -> str:
        return self.routed.up.layout.format

    @property
    def shape(self) -> MoEShape:
        return MoEShape(self.experts, self.routed.width, self.hidden, self.router.top_k)

    def __str__(self) -> str:
        return f"{self.format} {self.shape}"


@dataclass(frozen=True, eq=False)
class Mlp:
    width: int
    up: Matrix
    down: Matrix
    pairing: Pairing = Pairing.GATE_FIRST
    activation: Activation = Activation()

    @property
    def kind(self) -> MlpKind:
        return MlpKind(
            self.width, self.up.stored, self.down.stored, self.pairing, self.activation
        )


@dataclass(frozen=True, eq=False)
class Router:
    kind: RouterKind
    biases: torch.Tensor | None = None
    hash_table: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class Parts:
    """One layer's weights, where vLLM keeps them."""

    dtype: torch.dtype
    hidden: int
    router: Router
    routed: Mlp
    gate: Matrix | None = None
    shared: Mlp | None = None
    shared_gate: Matrix | None = None
    expert_map: torch.Tensor | None = None

    @cached_property
    def weights(self) -> tuple[torch.Tensor | None, ...]:
        mlps = (each for each in (self.routed, self.shared) if each)
        matrices = (
            self.gate,
            self.shared_gate,
            *(m for e in mlps for m in (e.up, e.down)),
        )
        tensors = (tensor for each in matrices if each for tensor in each.tensors)
        return *tensors, self.router.biases, self.router.hash_table, self.expert_map

    @property
    def kind(self) -> Kind:
        return Kind(
            self.dtype,
            self.hidden,
            self.routed.up.count,
            self.router.kind,
            self.routed.kind,
            self.gate.stored if self.gate else None,
            self.shared.kind if self.shared else None,
            self.shared_gate.stored if self.shared_gate else None,
        )
