# SPDX-License-Identifier: Apache-2.0
"""The static check of our modules, when real upstream files change under them."""

import shutil

import pytest

from tests.sandbox import SERIES, replace
from vllm_overlay.carry.api import find_problems

MOE = "vllm/model_executor/layers/fused_moe"
ELIGIBILITY, GEMV = f"{MOE}/dispatch/eligibility.py", f"{MOE}/dispatch/gemv.py"
RESIDENT = "def _weights_host_resident(*weights: torch.Tensor"
CDIV = "def cdiv(a: int, b: int"
WARMUP = "    def compile_many("


@pytest.fixture(scope="module")
def trees(sdist, tmp_path_factory):
    root = tmp_path_factory.mktemp("api")
    for name in ("base", "target"):
        for source in (SERIES.overlay, sdist(SERIES.base_version())):
            # With new times: Jedi caches parses on disk, by path and time.
            shutil.copytree(
                source / "vllm",
                root / name / "vllm",
                copy_function=shutil.copy,
                dirs_exist_ok=True,
            )
    return root / "target", root / "base"


@pytest.fixture
def problems(trees):
    target, base = trees

    def find(ours, theirs, old, new, lines=None):
        original = (target / theirs).read_bytes()
        replace(target / theirs, old, new)
        try:
            return [each.message for each in find_problems(ours, target, base, lines)]
        finally:
            (target / theirs).write_bytes(original)

    return find


@pytest.mark.parametrize(
    ("ours", "theirs", "old", "new", "expected"),
    [
        (
            ELIGIBILITY,
            f"{MOE}/fused_moe.py",
            RESIDENT,
            "def _renamed(*weights: torch.Tensor",
            f"cannot import {MOE.replace('/', '.')}.fused_moe._weights_host_resident",
        ),
        (
            ELIGIBILITY,
            f"{MOE}/fused_moe.py",
            RESIDENT,
            f"{RESIDENT}, strict: bool",
            "the call of _weights_host_resident does not fit: missing a required",
        ),
        (
            ELIGIBILITY,
            f"{MOE}/config.py",
            "def should_defer_moe_finalize(",
            "def defers(",
            "config.should_defer_moe_finalize no longer exists",
        ),
        (
            f"{MOE}/dispatch/gemv_tiles.py",
            "vllm/utils/math_utils.py",
            CDIV,
            "def cdiv(b: int, a: int",
            "cdiv has moved its parameter a",
        ),
        (
            GEMV,
            "vllm/model_executor/warmup/jit_warmup.py",
            WARMUP,
            f"    @abstractmethod\n{WARMUP}",
            "MoEGemv lacks the new abstract method compile_many",
        ),
    ],
)
def test_a_breaking_change_is_found(problems, ours, theirs, old, new, expected):
    found = problems(ours, theirs, old, new)
    assert found
    assert all(message.startswith(expected) for message in found), found


def test_a_compatible_change_is_no_problem(problems):
    ours, theirs = f"{MOE}/dispatch/gemv_tiles.py", "vllm/utils/math_utils.py"
    assert problems(ours, theirs, CDIV, "def cdiv(x: int, y: int, z: int = 0") == []


def test_only_our_lines_of_an_upstream_file_are_checked(problems):
    path, lines = "vllm/version.py", "import vllm.gone\nprint(unbound)\n# SPDX"
    assert problems(path, path, "# SPDX", lines, {1}) == ["cannot import vllm.gone"]
    assert problems(path, path, "# SPDX", lines, {2}) == [
        "the name unbound is not defined here"
    ]
