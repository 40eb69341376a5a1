# SPDX-License-Identifier: Apache-2.0
"""Notice hooks, wrappers and changed settings on what a fast path stands in for.

`why_altered` reads the objects, and is for recognising them. A `Watch` only compares
them with how they were, and is quick enough for each call.
"""

import functools
import inspect
import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as torch_module

from vllm.overlay.reasons import Checks, predicate

# The packages whose code vLLM's own methods consist of, with their decorators.
_PACKAGES = (
    *("vllm", "torch", "triton", "flashinfer"),
    *("contextlib", "functools", "typing_extensions"),
)
# Methods that choose a backend or load weights. No step calls them, and trainers often
# replace them.
_NOT_IN_A_STEP = re.compile(
    r"(^|_)load|^(create_weights|is_supported|can_implement|__(?!call__))"
)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_CONTENTS = ("_modules", "_parameters", "_buffers")


class Members(NamedTuple):
    """Only these members of an object or a module, which is free to change others."""

    owner: object
    names: Sequence[str]


def methods_of(owner: object) -> Members:
    """All that a step may call. A class's own helpers are among them."""
    classes = (each for each in type(owner).__mro__[:-1] if each is not torch.nn.Module)
    names = {
        name
        for each in classes
        for name, value in vars(each).items()
        if _is_call(value) and not _NOT_IN_A_STEP.search(name)
    }
    if isinstance(owner, torch.nn.Module):
        names |= {"__call__", "_call_impl", "forward"}
    return Members(owner, sorted(names))


def full_name(kind: type) -> str:
    """As allow-lists spell a class that would be slow or unsafe to import."""
    return f"{kind.__module__}.{kind.__qualname__}"


def defined_by(owner: object, *methods: str) -> set[str]:
    """The full names of the classes from which it inherits those that it has."""
    classes = type(owner).__mro__
    return {
        full_name(next(each for each in classes if method in vars(each)))
        for method in methods
        if hasattr(type(owner), method)
    }


@predicate
def why_altered(parts: Iterable[object]) -> Checks:
    """A part is a whole object, or `Members` of one."""
    for part in parts:
        owner, names = part if isinstance(part, Members) else methods_of(part)
        title = getattr(owner, "__name__", type(owner).__name__)
        if owner is part:
            yield any(hooks_of(owner)), f"{title} has a hook"
            # Such as the implementation that a `CustomOp` has chosen.
            names = [*names, *(n for n in vars(owner) if not _NOT_IN_A_STEP.search(n))]
        for name in names:
            yield _is_replaced(owner, name), f"{title}.{name} is wrapped or replaced"


class Watch:
    """Of a whole object it sees every attribute, tensor address, hook and method."""

    def __init__(self, parts: Iterable[object]) -> None:
        self._parts = parts = list(parts)
        members = (p if isinstance(p, Members) else methods_of(p) for p in parts)
        self._getters = [
            (owner, operator.attrgetter("__class__", *names))
            for owner, names in members
        ]
        self._views = [
            view
            for each in parts
            if not isinstance(each, Members)
            for view in _views(each)
        ]
        self._members = self._current_members()
        self._values = list(itertools.chain.from_iterable(self._views))
        self._tensors = [each for each in self._values if torch.is_tensor(each)]
        self._addresses = self._current_addresses()

    def holds(self) -> bool:
        """Whether all is as it was. It holds again once a change has been undone."""
        values = itertools.chain.from_iterable(self._views)
        return (
            sum(map(len, self._views)) == len(self._values)
            and all(map(operator.is_, values, self._values))
            and self._current_members() == self._members
            and self._current_addresses() == self._addresses
        )

    def change(self) -> str:
        """Why it does not hold, in words."""
        return why_altered(self._parts) or "a part or a setting has changed"

    def _current_members(self) -> list[object]:
        try:
            return [getter(owner) for owner, getter in self._getters]
        except AttributeError:  # One has been deleted.
            return []

    def _current_addresses(self) -> list[int]:
        return list(map(torch.Tensor.data_ptr, self._tensors))


class Verdict:
    """A predicate's result, which is taken anew whenever the parts have changed."""

    def __init__(
        self, parts: Callable[[], Iterable[object]], why_not: Callable[[], str | None]
    ) -> None:
        self._parts, self._why_not = parts, why_not
        self._watch: Watch | None = None
        self._reason: str | None = None

    def reason(self) -> str | None:
        if self._watch is None or not self._watch.holds():
            try:
                self._watch, self._reason = Watch(self._parts()), self._why_not()
            # A change that nobody foresaw must not stop the server.
            except Exception as error:
                self._watch = None
                return f"it cannot read the layer ({type(error).__name__}: {error})"
        return self._reason


def _views(owner: object) -> Iterator[Collection[object]]:
    """They follow later changes."""
    yield vars(owner).values()
    if isinstance(owner, torch.nn.Module):
        yield from (getattr(owner, name).values() for name in _CONTENTS)
        yield from (hooks.values() for hooks in hooks_of(owner))
    yield from (each for each in vars(owner).values() if type(each) is list)


def hooks_of(owner: object) -> list[dict[int, object]]:
    if not isinstance(owner, torch.nn.Module):
        return []
    everywhere = (getattr(torch_module, f"_global{name}") for name in _HOOKS)
    return [*(getattr(owner, name) for name in _HOOKS), *everywhere]


def _is_call(value: object) -> bool:
    if isinstance(value, classmethod | functools.partialmethod):
        return True
    return callable(value) and not isinstance(value, type | torch.nn.Module)


def _is_replaced(owner: object, name: str) -> bool:
    call = getattr(owner, name, None)
    if not _is_call(call):
        return False
    method = inspect.getattr_static(type(owner), name, None)
    # Even vLLM's own code in a method's place is not the method that was verified.
    if name in vars(owner) and inspect.isfunction(method):
        return bool(call != method.__get__(owner))
    return not _is_vllms(call)


def _is_vllms(call: Any) -> bool:
    """`functools.wraps` copies a function's names, but not its globals."""
    if inspect.ismethod(call):
        return _is_vllms(call.__func__)
    if isinstance(call, functools.partial):
        return _is_vllms(call.func)
    if inspect.isfunction(call):
        home = call.__globals__.get("__name__")
    else:
        home = (call if inspect.isbuiltin(call) else type(call)).__module__
    if str(home).partition(".")[0] not in _PACKAGES:
        return False
    inner = getattr(call, "__dict__", {}).get("__wrapped__")
    return inner is None or _is_vllms(inner)
