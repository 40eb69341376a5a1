# SPDX-License-Identifier: Apache-2.0
"""Notice hooks and wrappers on the Python that an eager prefill runs."""

from collections.abc import Iterator

import torch

from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.overlay.watch import Members, Verdict, Watch, hooks_of, why_altered

# What vLLM runs eagerly between the pieces of its own graphs.
_BETWEEN_PIECES = ("forward", "do_kv_cache_update", "_forward_core")


class SkippedCode:
    """A replay runs none of it."""

    def __init__(self, model: torch.nn.Module, attention_layers: list[object]) -> None:
        """The attention layers matter only if a graph holds them."""
        modules = list(_outside_compiled_code(model))
        tables = (table for each in modules for table in hooks_of(each))
        self._hooks = list({id(table): table for table in tables}.values())
        self._owners = {id(t): type(m).__name__ for m in modules for t in hooks_of(m)}
        # As they are now, they are in vLLM's own graphs too.
        self._modules = Watch(Members(each, ["forward"]) for each in modules)
        parts = []
        for layer in attention_layers:
            owner = getattr(layer, "impl", layer)
            names = [name for name in _BETWEEN_PIECES if hasattr(owner, name)]
            parts.append(Members(owner, names))
        self._attention = Verdict(lambda: parts, lambda: why_altered(parts))

    def why_needed(self) -> str | None:
        for hooks in filter(None, self._hooks):
            if not all(map(_is_the_models, hooks.values())):
                return f"{self._owners[id(hooks)]} has a hook"
        if not self._modules.holds():
            return "a module's forward has been replaced"
        return self._attention.reason()


def _is_the_models(hook: object) -> bool:
    """Transformers' models collect the hidden states that a drafter reads by hooks."""
    return getattr(hook, "__module__", "").partition(".")[0] in ("transformers", "vllm")


def _outside_compiled_code(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Compiled code notices no change either."""
    yield module
    is_compiled = isinstance(module, TorchCompileWithNoGuardsWrapper)
    if not is_compiled or getattr(module, "do_not_compile", True):
        for child in module.children():
            yield from _outside_compiled_code(child)
