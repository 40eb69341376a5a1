# SPDX-License-Identifier: Apache-2.0
"""Pass over a vision or audio tower that vLLM leaves out, and yet fails to build.

It builds such a tower on the meta device, where reading a tensor's value fails.
"""

import linecache
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import Module

from vllm.model_executor.models import utils


def pass_over_unused() -> list[Exception]:
    """The list gets the errors."""
    failures: list[Exception] = []
    no_init_weights = utils.no_init_weights

    @contextmanager
    def lenient(
        model: Module, placeholder: Callable[[Module], Module], **options: Any
    ) -> Iterator[None]:
        try:
            with no_init_weights(model, placeholder, **options):
                yield
        except Exception as error:
            # With `targets`, the block also builds what is kept.
            if options.get("targets") or not (name := _being_assigned(model, error)):
                raise
            setattr(model, name, placeholder(Module()))
            failures.append(error)

    utils.no_init_weights = lenient
    return failures


def _being_assigned(model: Module, error: Exception) -> str | None:
    for frame, number in traceback.walk_tb(error.__traceback__):
        line = linecache.getline(frame.f_code.co_filename, number)
        found = re.match(r"\s*self\.(\w+) = ", line)
        if found and frame.f_locals.get("self") is model:
            return found[1]
    return None
