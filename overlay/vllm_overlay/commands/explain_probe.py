# SPDX-License-Identifier: Apache-2.0
"""`explain`'s process: build the model for an absent card, and ask each patch."""

import gc
import traceback
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_overlay.commands import discovery
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.absent.cards import Card
from vllm_overlay.harness.outlook import Outlook, foresee, from_decisions

# More than any one machine has, so that vLLM does not look for others.
_CARDS = 1024
_UNUSED = (
    "vLLM itself may not start. It fails to build a tower that it leaves out ({})."
)


@dataclass(frozen=True)
class Answer:
    ranks: int
    # Each kind of MoE layer, as its format, backend and shape, and their number.
    layers: dict[tuple[str, str, tuple[int, ...]], int]
    outlooks: dict[str, Outlook]
    # The language model's `model_type`.
    family: str
    # On one GPU and with no speculation, as every served figure was measured.
    is_plain: bool
    warnings: list[str]


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        self._model = str(model)

    def ask(self, card: Card, words: list[str], patches: list[str]) -> Answer | str:
        """A string says why vLLM does not start."""
        gc.set_threshold(100_000)  # For speed, as in `emulate_gpu`.
        from vllm_overlay.harness.absent import device, launches

        try:
            device.install(card, _CARDS)
            launches.skip_all(card)
            from vllm_overlay.harness.absent import engine, towers

            failures = towers.pass_over_unused()
            runner = engine.build_runner(engine.configure(self._model, words))
        except OverlayError as error:
            return str(error)
        except Exception as error:
            return _in_words(error)
        from vllm_overlay.suites.moe_dispatch.layer_kinds import kind_of, moe_runners

        kinds = map(kind_of, moe_runners(runner.vllm_config))
        return Answer(
            runner.parallel_config.tensor_parallel_size,
            Counter((kind.format, kind.backend, kind.shape) for kind in kinds),
            {name: own for name in patches if (own := _outlook(name, runner))},
            runner.model_config.hf_text_config.model_type,
            runner.parallel_config.world_size_across_dp == 1
            and not runner.speculative_config,
            [_UNUSED.format(_in_words(each).rstrip(".")) for each in failures],
        )


def _outlook(patch: str, runner: Any) -> Outlook | None:
    """A fast path's suite needs an `explain` only for what the tuner does not tell."""
    if suite := discovery.module_of(patch, "explain"):
        outlook: Outlook = suite.outlook(runner)
        return outlook
    if not find_spec("vllm.overlay"):
        return None
    from vllm.overlay.paths import fast_paths

    for path in fast_paths():
        if path.name == patch:
            foresee(path, runner)
            return from_decisions(path)
    return None


def _in_words(error: Exception) -> str:
    if hasattr(error, "errors"):  # Pydantic's own text quotes the whole configuration.
        return " ".join(each["msg"] for each in error.errors()).removeprefix(
            "Value error, "
        )
    if isinstance(error, ValueError | NotImplementedError) and str(error):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"{Path(frame.filename).name}:{frame.lineno}"
    return f"{type(error).__name__} in {where}: {str(error) or frame.line}"
