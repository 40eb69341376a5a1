# SPDX-License-Identifier: Apache-2.0
"""What every `--plot` option shares."""

import io
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.output import check_writable, write_atomically

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise OverlayError(f"--plot needs a file that ends in {', '.join(_FORMATS)}.")
    check_writable(path, "--plot")
    if find_spec("matplotlib") is None:
        raise OverlayError("--plot needs matplotlib. Run `pip install matplotlib`.")


def save_plot(figure: Any, path: Path) -> None:
    image = io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower())
    write_atomically(path, image.getvalue())


def png(figure: Any) -> bytes:
    """The same bytes for the same figure, whichever matplotlib version names itself."""
    image = io.BytesIO()
    figure.savefig(image, format="png", metadata={"Software": None})
    return image.getvalue()
