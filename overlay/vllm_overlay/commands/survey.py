# SPDX-License-Identifier: Apache-2.0
"""Rewrite the docs' table of popular models with what `explain` says of each.

python -m vllm_overlay.commands.survey
"""

import re
from concurrent.futures import ThreadPoolExecutor

from vllm_overlay.commands.explain import explanation
from vllm_overlay.core.errors import report_errors
from vllm_overlay.core.output import format_table, write_atomically
from vllm_overlay.core.series import Series
from vllm_overlay.harness.absent.cards import CARDS
from vllm_overlay.suites.popular.models import MODELS

PAGE = Series.default().overlay.parent / "docs/models.md"
_REGION = re.compile(r"(?<=<!-- survey -->\n).*?(?=<!-- end -->)", re.DOTALL)
_HEADER = ("Model", "Name", "-tp", "Experts", "vLLM's backend", "Fast paths")


def row(name: str) -> tuple[object, ...]:
    model = MODELS[name]
    found = explanation(name, CARDS["H200"], model.ranks)
    kinds, on = found["moe"], (n["name"] for n in found["patches"] if n["active"])
    return (
        *(model.title, f"`{name}`", model.ranks),
        ", ".join(dict.fromkeys(kind["format"] for kind in kinds)),
        ", ".join(dict.fromkeys(kind["backend"] for kind in kinds)),
        ", ".join(filter(_is_fast_path, on)) or "none",
    )


def _is_fast_path(patch: str) -> bool:
    declarations = Series.default().overlay / "vllm/overlay/paths"
    return (declarations / f"{patch.replace('-', '_')}.py").exists()


def render() -> str:
    with ThreadPoolExecutor(2) as pool:
        table = format_table(_HEADER, pool.map(row, MODELS))
    return _REGION.sub(lambda _: f"{table}\n", PAGE.read_text())


def main() -> None:
    write_atomically(PAGE, render().encode())


if __name__ == "__main__":
    raise SystemExit(report_errors(main))
