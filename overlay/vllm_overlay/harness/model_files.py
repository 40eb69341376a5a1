# SPDX-License-Identifier: Apache-2.0
"""Find a model's `config.json`, in a directory or on the Hub, and hand it to vLLM."""

import json
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.text import read_text


def read_config(model: str) -> dict[str, Any]:
    path = Path(model).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists():
        path = _download(model)
    try:
        config = json.loads(read_text(path))
        if isinstance(config, dict) and isinstance(
            config.get("text_config") or {}, dict
        ):
            return config
        problem = "it is not an object"
    except ValueError as error:
        problem = str(error)
    raise OverlayError(f"{path} is not a model's config: {problem}. Restore the file.")


def _download(model: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # The Hub's client has many types of its own.
        raise OverlayError(
            f"{model} is not a path here, and the Hugging Face Hub gave no config for "
            f"it ({type(error).__name__}). Check the name, or give its directory."
        ) from None


def stage(model: str, directory: Path) -> Path:
    """vLLM takes only a directory, and only plain UTF-8."""
    path = Path(model).expanduser()
    if not path.exists():
        return Path(model)  # A name on the Hub.
    config, source = read_config(model), path if path.is_dir() else path.parent
    if not any(source.glob("*.py")):  # Without the model's code, use what is built in.
        config.pop("auto_map", None)
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    for each in source.iterdir():
        if each.name != "config.json":
            (directory / each.name).symlink_to(each.resolve())
    return directory
