# SPDX-License-Identifier: Apache-2.0
"""Keep graphs from replaying on weights that a reload has stored in another way.

Humming, for one, picks the encoding of INT4 weights by their values. A CUDA graph holds
the kernel for the old encoding, and a compiled graph holds its name.
"""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from vllm.logger import init_logger
from vllm.overlay.ranks import of_all_ranks

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

logger = init_logger(__name__)


@dataclass
class _Engine:
    runner: "weakref.ref[GPUModelRunner]"
    # By fast path: what describes its weights, and what that said before the capture.
    layouts: dict[str, tuple[Callable[[], object], object]] = field(
        default_factory=dict
    )
    # While the graphs are off, each switch and its former value.
    switched: list[tuple[weakref.ref[Any], str, bool]] = field(default_factory=list)


# By model. A drafter has the same entry as its target.
_engines: weakref.WeakKeyDictionary[torch.nn.Module, _Engine] = (
    weakref.WeakKeyDictionary()
)
_refreshers: weakref.WeakKeyDictionary[torch.nn.Module, list[Callable[[], None]]] = (
    weakref.WeakKeyDictionary()
)


def after_reloads(models: torch.nn.Module, refresh: Callable[[], None]) -> None:
    """For what is derived from weights. `models` is what an offer is given."""
    for model in models.children():
        _refreshers.setdefault(model, []).append(refresh)


def guard_graphs(
    runner: "GPUModelRunner", path: str, describe: Callable[[], object]
) -> None:
    """They replay only while `describe` gives what it does now. All ranks call this."""
    engine = _engines.get(runner.get_model()) or _Engine(weakref.ref(runner))
    engine.layouts[path] = describe, describe()
    _engines.update(dict.fromkeys(models_of(runner).values(), engine))


def check_graphs(model: torch.nn.Module) -> None:
    """vLLM calls this at the end of every load, on every rank."""
    for refresh in _refreshers.get(model, ()):
        refresh()
    engine = _engines.get(model)
    if engine is None or (runner := engine.runner()) is None:
        return
    own = any(describe() != before for describe, before in engine.layouts.values())
    # Graphs hold collectives, which every rank has to launch in the same way.
    if not any(of_all_ranks(own)):
        while engine.switched:
            owner, name, value = engine.switched.pop()
            setattr(owner(), name, value)
    elif not engine.switched:
        for owner, name, off in _switches(runner):
            if (value := getattr(owner, name)) != off:
                engine.switched.append((weakref.ref(owner), name, value))
                setattr(owner, name, off)
        if engine.switched:
            logger.warning(
                "The reloaded weights are not stored like those that the graphs were "
                "made for, so the model now runs eagerly, which is slower. To get the "
                "graphs back, start the engine with weights like the new ones."
            )


def models_of(runner: "GPUModelRunner") -> torch.nn.ModuleDict:
    """The "target", and its "drafter" if it has one with weights."""
    models = {"target": runner.get_model(), "drafter": runner.get_draft_model()}
    return torch.nn.ModuleDict(
        {n: each for n, each in models.items() if each is not None}
    )


def _switches(runner: "GPUModelRunner") -> Iterator[tuple[Any, str, bool]]:
    """Each attribute that decides whether a graph runs, and its value for "no"."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    for owner in filter(None, (runner, runner.speculator)):
        for value in vars(owner).values():
            if isinstance(value, CudaGraphManager):
                yield value, "_graphs_captured", False
    for model in models_of(runner).values():
        for module in model.modules():
            if "do_not_compile" in vars(module):
                yield module, "do_not_compile", True
