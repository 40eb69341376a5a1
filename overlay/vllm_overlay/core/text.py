# SPDX-License-Identifier: Apache-2.0
"""Read the project's text files however an editor saved them."""

import codecs
import io
from pathlib import Path

from vllm_overlay.core.errors import OverlayError

MAX_BYTES = 8 << 20


def decode(data: bytes) -> str:
    """Decode so that `encode` restores every byte, valid UTF-8 or not."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def split_lines(text: str) -> list[str]:
    """Split at LF alone and keep it; `str.splitlines` also splits at form feeds."""
    return io.StringIO(text, newline="\n").readlines()


def read_if_file(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def is_executable(path: Path) -> bool:
    return path.is_file() and bool(path.stat().st_mode & 0o100)


def read_text(path: Path) -> str:
    """Read a file without its byte order mark. Line endings are left alone."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OverlayError(
            f"cannot read {path}: {error.strerror}. Restore the file."
        ) from None
    if len(data) > MAX_BYTES:
        raise OverlayError(
            f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Keep new code and "
            "data under overlay/vllm/, and only small edits in patches."
        )
    return text_of(data)


def text_of(data: bytes) -> str:
    # Windows PowerShell writes UTF-16 when it redirects output.
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", "replace")
    return decode(data.removeprefix(codecs.BOM_UTF8))


def read_entries(path: Path) -> list[str]:
    """Read one entry a line, without blank lines, padding and `#` comments."""
    lines = (line.partition("#")[0].strip() for line in read_text(path).splitlines())
    return [line for line in lines if line]
