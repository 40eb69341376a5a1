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
        self._hooks = [(each, hooks) for each in modules for hooks in hooks_of(each)]
        # As they are now, they are in vLLM's own graphs too.
        self._modules = Watch(Members(each, ["forward"]) for each in modules)
        parts = []
        for layer in attention_layers:
            owner = getattr(layer, "impl", layer)
            names = [name for name in _BETWEEN_PIECES if hasattr(owner, name)]
            parts.append(Members(owner, names))
        self._attention = Verdict(lambda: parts, lambda: why_altered(parts))

    def why_needed(self) -> str | None:
        for module, hooks in self._hooks:
            if hooks and not all(map(_is_the_models, hooks.values())):
                return f"{type(module).__name__} has a hook"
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
