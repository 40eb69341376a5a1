# SPDX-License-Identifier: Apache-2.0
"""In a worker: which fast paths serve the current step, from Python or from a graph."""

from collections.abc import Hashable, Iterable, Iterator
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch

from vllm.overlay import fast_path

_Graph = TypeVar("_Graph", bound=Hashable)
_step: set[str] = set()
# For each of vLLM's graph managers, the paths that each of its graphs holds.
_graphs: WeakKeyDictionary[object, dict[Hashable, set[str]]] = WeakKeyDictionary()
# Those of the graph that is being warmed up or captured.
_recording: set[str] | None = None


def _note_call(path: str) -> None:
    _step.add(path)
    # What runs between a piecewise graph's pieces runs again, and counts then.
    if _recording is not None and torch.cuda.is_current_stream_capturing():
        _recording.add(path)


fast_path.listeners.append(_note_call)


def recording(manager: object, graphs: Iterable[_Graph]) -> Iterator[_Graph]:
    """Yield each graph's descriptor, and note the paths that its capture calls."""
    global _recording
    try:
        for graph in graphs:
            _recording = _graphs.setdefault(manager, {}).setdefault(graph, set())
            yield graph
    finally:
        _recording = None


def note_step() -> None:
    _step.clear()


def note_replay(manager: object, graph: Hashable) -> None:
    _step.update(_graphs.get(manager, {}).get(graph, ()))


def paths_of_step() -> list[str]:
    return list(_step)
