# SPDX-License-Identifier: Apache-2.0
"""`compare`: stock and the overlay predict one text, in decoding and in prefills."""

import json
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import check_writable, write_atomically
from vllm_overlay.core.text import MAX_BYTES, text_of
from vllm_overlay.harness import engine
from vllm_overlay.harness.gpu import require_gpu
from vllm_overlay.harness.server import ARMS
from vllm_overlay.suites.serving.comparison import Comparison, Phase, Step

_PHASES = ("decode", "prefill")
_CONTROL_BATCH = 16


class Engine(engine.Engine):
    probe = f"{__package__}.compare_probe:Probe"


def compare(
    model: str,
    text: Path | None,
    tokens: int,
    batch: int,
    output: Path | None,
    options: list[str],
) -> int:
    check_writable(output)
    words = _read(text) if text else "\n".join(topics.values())
    if not words.strip():
        raise OverlayError(f"{text} has no text. Give a file of some pages of prose.")
    current_merge()  # Report a broken patch set before loading a model.
    gpu = require_gpu()
    # For each phase, the steps of stock, the control and the overlay.
    steps: dict[str, list[list[Step]]] = {phase: [] for phase in _PHASES}
    batches = {
        "stock": [batch, _CONTROL_BATCH if batch == 1 else 1],
        "overlay": [batch],
    }
    for arm, variables in ARMS.items():  # In turn, so that each has the whole GPU.
        print(f"Starting {model} on {arm}.", flush=True)
        with tempfile.TemporaryDirectory() as work:
            log = Path(work, f"{arm}.log")
            with Engine(Path(model), log, variables, words=options) as running:
                for phase, runs in steps.items():
                    runs += [running(phase, words, tokens, n) for n in batches[arm]]
                paths = running("fast_paths")
    decode, prefill = (
        Phase.of(stock, ours, control) for stock, control, ours in steps.values()
    )
    result = Comparison(decode, prefill, paths)
    if output:
        fields = {"model": model, "gpu": gpu, "batch": batch, **decode.as_json()}
        fields |= {"prefill": prefill.as_json(), "fast_paths": paths}
        fields["passed"] = result.failure() is None
        write_atomically(output, f"{json.dumps(fields, indent=2)}\n".encode())
    print(result)
    return 1 if result.failure() else 0


def _read(path: Path) -> str:
    """Its start, which is more than any run decodes."""
    with path.open("rb") as file:
        words = text_of(file.read(MAX_BYTES))
        if file.read(1):  # A character may have been cut in two.
            words = words[:-4]
    try:
        words.encode()
    except UnicodeError:
        raise OverlayError(f"{path} is not UTF-8. Save it in that encoding.") from None
    return words
