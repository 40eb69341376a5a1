# SPDX-License-Identifier: Apache-2.0
"""`bench rocm`: DeepSeek-V4's decode attention on ROCm's kernels."""

from functools import partial
from pathlib import Path

from vllm_overlay.core import launch
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import check_writable, format_table
from vllm_overlay.harness import results
from vllm_overlay.harness.gpu import require_gpu

ROWS = (1, 4, 8, 16)
CONTEXT = 32768
_LAYERS = 16


def bench(output: Path | None) -> None:
    check_writable(output)
    launch.enable("rocm-dense-decode")
    gpu = require_gpu()
    from vllm_overlay.suites.rocm_dense_decode.emulation import (
        architectures,
        as_architecture,
    )

    rows = []
    # On any other AMD GPU, asking for gfx950 gives the error.
    for name in architectures() or ["gfx950"]:
        with as_architecture(name):
            rows += [_measure(gpu, name, ratio, n) for ratio in (4, 128) for n in ROWS]
        results.save(output, rows)
    print(f"{gpu}, microseconds, stock → overlay. The outputs are bitwise equal.")
    print(describe(rows))


def describe(rows: list[results.Row]) -> str:
    lines = (
        (
            "gfx942" if row.area == "rocm-gfx942" else "gfx950",
            f"C{row.case['ratio']}",
            row.case["rows"],
            results.pair(row.stock_us, row.overlay_us),
            f"{row.stock_us - row.overlay_us:.1f}",
            f"{row.details['floor_us']:.1f}",
            *(
                results.pair(*row.details[key]) if key in row.details else ""
                for key in ("holes_us", "builder_us")
            ),
        )
        for row in rows
    )
    header = ("kernel", "layer", "rows", "a layer", "saved", "floor")
    return format_table((*header, "with holes", "builder"), lines)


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
    details: dict[str, object] = {"floor_us": round(2 * floor, 2)}
    if ratio == 4:
        details["holes_us"] = [round(us, 2) for us in time(384, holes=True)]
    else:
        builds = time_eager([[each.build] * 8 for each in layers])
        details["builder_us"] = [round(us, 2) for us in builds]
    case: dict[str, str | int] = {"rows": rows, "ratio": ratio}
    area = "rocm" if architecture == "gfx950" else f"rocm-{architecture}"
    return results.Row(area, case, gpu, stock, overlay, details)
