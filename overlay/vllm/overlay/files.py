# SPDX-License-Identifier: Apache-2.0
"""Save a file whole, for this user and for whoever runs the image later."""

import os
import uuid
from contextlib import suppress
from pathlib import Path


def write_file(path: Path, data: bytes) -> None:
    """vLLM's `atomic_writer` would replace a link, and make the file private."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            partial.chmod(path.stat().st_mode & 0o777)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
