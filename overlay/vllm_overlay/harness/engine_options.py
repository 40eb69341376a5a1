# SPDX-License-Identifier: Apache-2.0
"""Read vLLM's engine options from a command line."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm_overlay.core.errors import OverlayError


def parse(words: Sequence[str], **defaults: Any) -> Namespace:
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = _refuse
    parser.set_defaults(**defaults)
    parsed: Namespace = parser.parse_args(list(words))
    return parsed


def engine_options(words: Sequence[str]) -> dict[str, Any]:
    """Those of `EngineArgs` that differ from its defaults."""
    given, usual = (vars(parse(words)), vars(parse(()))) if words else ({}, {})
    return {name: value for name, value in given.items() if value != usual[name]}


def _refuse(message: str) -> NoReturn:
    raise OverlayError(f"vLLM does not take the options after `--`: {message}")
