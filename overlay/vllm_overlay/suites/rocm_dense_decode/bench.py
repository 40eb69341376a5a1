# SPDX-License-Identifier: Apache-2.0
"""`bench rocm`: DeepSeek-V4's decode attention on ROCm's kernels."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness import benchmark, results

ROWS = (1, 4, 8, 16)
CONTEXT = 32768
_LAYERS = 16


def bench(output: Path | None) -> None:
    unit = "microseconds a layer. The outputs are bitwise equal"
    benchmark.run("rocm-dense-decode", output, _rows, unit)


def _rows(gpu: str) -> Iterator[results.Row]:
    from vllm_overlay.suites.rocm_dense_decode import emulation

    # On any other AMD GPU, asking for gfx950 gives the error.
    for name in emulation.architectures() or ["gfx950"]:
        with emulation.as_architecture(name):
            yield from (_measure(gpu, name, c, n) for c in (4, 128) for n in ROWS)


def _measure(gpu: str, architecture: str, ratio: int, rows: int) -> results.Row:
    import torch

    from vllm_overlay.harness.timing import capture, time_captured, time_eager
    from vllm_overlay.suites.rocm_dense_decode.decode import Layer, Step, launches
    from vllm_overlay.suites.rocm_dense_decode.emulation import HEADS

    heads = HEADS[architecture]
    step = Step(ratio, rows, "cuda", heads, max_length=CONTEXT, layers=_LAYERS)
    layers = (Layer(step, ragged=True), Layer(step))

    def time(keys: int, holes: bool = False) -> list[float]:
        step.fill([keys] * rows, holes)
        # vLLM captures C128 layers with adaptive splits.
        calls = [partial(each.decode, each.build(), ratio == 128) for each in layers]
        with launches() as names:
            found = calls[1]()
        graph, (replayed,) = capture(calls[1:])
        graph.replay()
        expected = calls[0]()
        if len(names) != 2 or not all(map(expected.equal, (found, replayed))):
            raise OverlayError(
                f"dense C{ratio} decode is wrong, or did not run, at {rows} rows. "
                "Serve with VLLM_OVERLAY_DISABLE=rocm-dense-decode, and report this."
            )
        arms = [[partial(call, n) for n in range(_LAYERS)] for call in calls]
        return time_captured(arms)

    stock, overlay = time(CONTEXT // ratio)
    (floor,) = time_captured([[torch.zeros(1, device="cuda").zero_] * _LAYERS])
    details: dict[str, object] = {
        "kernel": architecture,
        "floor_us": round(2 * floor, 2),
    }
    if ratio == 4:
        details["holes_us"] = [round(us, 2) for us in time(384, holes=True)]
    else:
        builds = time_eager([[each.build] * 8 for each in layers])
        details["builder_us"] = [round(us, 2) for us in builds]
    case = {"rows": rows, "ratio": ratio}
    area = "rocm" if architecture == "gfx950" else f"rocm-{architecture}"
    return results.Row(area, case, gpu, stock, overlay, details)
