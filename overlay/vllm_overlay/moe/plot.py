# SPDX-License-Identifier: Apache-2.0
"""Draw the crossover of a calibration."""

import io
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.moe.crossover import MIN_SPEEDUP, Point
from vllm_overlay.output import check_writable, write_atomically

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise OverlayError(f"--plot needs a file that ends in {', '.join(_FORMATS)}.")
    check_writable(path, "--plot")
    if find_spec("matplotlib") is None:
        raise OverlayError("--plot needs matplotlib. Run `pip install matplotlib`.")


def draw(path: Path, device: str, sweeps: Mapping[str, Sequence[Point]]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"GEMV speed-up over stock on its worst route, {device}")
    modes = {"captured": "In CUDA graphs", "eager": "Eager"}
    for axes, (mode, title) in zip(figure.subplots(1, 2), modes.items(), strict=True):
        for shape, points in sweeps.items():
            sizes = [point.num_tokens for point in points]
            axes.plot(sizes, [getattr(p, mode) for p in points], ".-", label=shape)
        axes.axhline(MIN_SPEEDUP, color="grey", linestyle="--", label="threshold")
        axes.set(title=title, xlabel="M, tokens in a call", ylabel="speed-up")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower())
    write_atomically(path, image.getvalue())
