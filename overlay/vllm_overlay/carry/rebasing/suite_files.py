# SPDX-License-Identifier: Apache-2.0
"""Find the files of a patch's checks and benchmarks, which use vLLM's names too."""

import re
from pathlib import Path

_MODULE = re.compile(r"\bvllm_overlay(?:\.\w+)*")
_FROM = re.compile(r"from (vllm_overlay[\w.]*) import (\([^)]*\)|.*)")
_USES_VLLM = re.compile(r"(?:from |import |\")vllm[. ]")
# These name every patch, or every command.
_CENTRAL = ("check.py", "cli.py", "headline.py")


def tool_files(overlay: Path, patch: str) -> list[str]:
    """The files that use vLLM, among those that name the patch and what they import."""
    texts = {
        str(file.relative_to(overlay)): file.read_text(encoding="utf-8-sig")
        for file in overlay.glob("vllm_overlay/**/*.py")
        if file.parent.name != "vllm_overlay" or file.name not in _CENTRAL
    }
    pending = [
        path
        for path, text in texts.items()
        if re.search(rf'(enable\w*\("|`){re.escape(patch)}["`]', text)
        and not path.endswith(_CENTRAL[-1])
    ]
    reached: set[str] = set()
    while pending:
        if (path := pending.pop()) in texts and path not in reached:
            reached.add(path)
            pending += _named_files(texts[path])
    return sorted(path for path in reached if _USES_VLLM.search(texts[path]))


def _named_files(text: str) -> list[str]:
    modules = _MODULE.findall(text) + [
        f"{package}.{name}"
        for package, names in _FROM.findall(text)
        for name in re.findall(r"\w+", names)
    ]
    return [f"{module.replace('.', '/')}.py" for module in modules]
