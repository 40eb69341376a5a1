# SPDX-License-Identifier: Apache-2.0
"""`bench mhc`: DeepSeek-V4's hyper-connections between two sublayers."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import benchmark, results

HIDDEN_SIZES = {"v4-flash": 4096, "v4-pro": 7168}
SIZES = (1, 2, 4, 8, 16)
_CALLS = 8


def bench(output: Path | None) -> None:
    def rows(gpu: str) -> Iterator[results.Row]:
        return (measure(gpu, model, m) for model in HIDDEN_SIZES for m in SIZES)

    benchmark.run("decode-mhc", output, rows, "microseconds a call")


def measure(gpu: str, model: str, tokens: int) -> results.Row:
    from vllm.model_executor.kernels.decode_mhc import trial
    from vllm.model_executor.kernels.decode_mhc.launch import Inputs
    from vllm_overlay.harness.timing import bytes_per_microsecond, time_captured
    from vllm_overlay.suites.decode_mhc.inputs import call, installed

    hidden = HIDDEN_SIZES[model]
    first = trial.random_inputs(tokens, hidden, "cuda")
    layers = [
        first._replace(projection=first.projection.clone()) for _ in range(_CALLS)
    ]

    def spacer(inputs: Inputs) -> Inputs:
        inputs.x.neg_()
        return inputs

    def stock(inputs: Inputs) -> None:
        call(spacer(inputs))

    def ours(inputs: Inputs) -> None:
        with installed(hidden, "cuda"):
            stock(inputs)

    with installed(hidden, "cuda"):
        if not trial.error(call(first), first) < trial.TOLERANCE:
            raise OverlayError(
                f"the kernels are wrong for {tokens} tokens. Serve with "
                "VLLM_OVERLAY_DECODE_MHC=0, and report this."
            )
    between, before, after = time_captured(
        [[partial(arm, each) for each in layers] for arm in (spacer, stock, ours)]
    )
    floor = sum(each.nbytes for each in first) / bytes_per_microsecond()
    case = {"model": model, "m": tokens}
    details = {"floor_us": round(floor, 2)}
    return results.Row("mhc", case, gpu, before - between, after - between, details)
