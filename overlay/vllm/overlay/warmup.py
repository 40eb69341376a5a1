# SPDX-License-Identifier: Apache-2.0
"""Compile a fast path's kernels in vLLM's JIT warm-up, so that no request does."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from vllm.model_executor.warmup.jit_warmup import VllmJitKernel


@dataclass(frozen=True)
class Build:
    """A call that compiles kernels. Layers that ask for the same one share it."""

    function: Callable[..., object]
    arguments: tuple[Hashable, ...] = ()


class WarmUp(VllmJitKernel[Build]):
    """Call `register_warmup(function, *arguments)` while a layer is being built.

    A subclass can override `builds` to turn other arguments into several builds.
    """

    CompileKey = Build

    def builds(self, *arguments: Any) -> Iterator[Build]:
        yield Build(arguments[0], arguments[1:])

    def get_warmup_keys(self, *arguments: Any) -> list[Build]:
        return list(dict.fromkeys(self.builds(*arguments)))

    def compile(self, key: Build) -> None:
        key.function(*key.arguments)
