# SPDX-License-Identifier: Apache-2.0
"""The static check of our modules, when real upstream files change under them."""

import shutil

import jedi
import pytest

from tests.marks import needs_patch
from tests.repos import MATH, append
from tests.sandbox import SERIES, replace
from vllm_overlay.carry.rebasing.api import Comparison, find_problems

MOE = "vllm/model_executor/layers/fused_moe"
ELIGIBILITY = f"{MOE}/dispatch/eligibility.py"
RESIDENT = "def _weights_host_resident(*weights: torch.Tensor"
CDIV = "def cdiv(a: int, b: int"
WARMUP = "    def compile_many("
STAGE = "output_bin_counts = None"
NEW_STAGE = (
    "GPUModelRunner.postprocess_sampled now calls advance, which KNOWN_CALLS does not "
    "list"
)


@pytest.fixture(scope="module")
def trees(sdist, tmp_path_factory):
    root = tmp_path_factory.mktemp("api")
    for name in ("base", "target"):
        for source in (SERIES.overlay, sdist(SERIES.release())):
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
            "vllm/overlay/warmup.py",
            "vllm/model_executor/warmup/jit_warmup.py",
            WARMUP,
            f"    @abstractmethod\n{WARMUP}",
            "WarmUp lacks the new abstract method compile_many",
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


BUCKETS = "vllm/v1/worker/gpu/context_buckets.py"
PORTABLE = "vllm/models/deepseek_v4/nvidia/portable"


@pytest.mark.parametrize(
    ("ours", "theirs", "old", "new", "expected"),
    [
        pytest.param(
            ELIGIBILITY,
            "vllm/model_executor/models/qwen3_moe.py",
            "class Qwen3MoeMLP(",
            "class Renamed(",
            "no longer defines vllm.model_executor.models.qwen3_moe.Qwen3MoeMLP",
            id="a dotted name in a string",
        ),
        pytest.param(
            ELIGIBILITY,
            f"{MOE}/experts/lora_experts_mixin.py",
            "_lora_context",
            "_adapters",
            "experts._lora_context no longer exists",
            id="getattr",
        ),
        pytest.param(
            f"{PORTABLE}/indexer.py",
            "vllm/models/deepseek_v4/attention.py",
            "def _get_attn_cls(",
            "def _attention_class(",
            "DeepseekV4Indexer._get_attn_cls no longer exists",
            id="an override",
        ),
        pytest.param(
            BUCKETS,
            "vllm/v1/worker/gpu/input_batch.py",
            "    seq_lens_cpu_upper_bound: ",
            "    longest: ",
            "batch.seq_lens_cpu_upper_bound no longer exists",
            id="a type that is imported for annotations only",
        ),
        pytest.param(
            f"{PORTABLE}/warmup.py",
            "vllm/model_executor/warmup/jit_warmup.py",
            "_registrations",
            "_pending",
            "collected._registrations no longer exists",
            id="a private attribute",
        ),
    ],
)
def test_a_name_that_no_import_shows_is_found(trees, ours, theirs, old, new, expected):
    target, base = trees
    original = (target / theirs).read_text()
    assert old in original
    (target / theirs).write_text(original.replace(old, new))
    try:
        found = [each.message for each in find_problems(ours, target, base)]
    finally:
        (target / theirs).write_text(original)
    assert any(expected in message for message in found), found


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('KINDS = ("round_down",)', "vLLM no longer defines round_down"),
        ("def f(x):\n    return x.round_down", "vLLM no longer defines round_down"),
        (
            (
                "try:\n    from vllm.utils.math_utils import round_down\n"
                "except ImportError:\n    from vllm.utils.math_utils import older"
            ),
            "cannot import vllm.utils.math_utils.round_down",
        ),
        (
            (
                "try:\n    from vllm.utils.math_utils import rounded\n"
                "except ImportError:\n    from vllm.utils.math_utils import round_down"
            ),
            None,
        ),
    ],
    ids=["a string", "an untyped value", "no alternative works", "one works"],
)
def test_a_renamed_function(tmp_path, code, expected):
    for tree, name in (("base", "round_down"), ("target", "rounded")):
        append(tmp_path / tree / "vllm/__init__.py", "")
        append(tmp_path / tree / MATH, f"def {name}():\n    pass\n")
        append(tmp_path / tree / "vllm/ours.py", f"{code}\n")
    found = find_problems("vllm/ours.py", tmp_path / "target", tmp_path / "base")
    assert [each.message for each in found][:1] == ([expected] if expected else [])


@needs_patch("step-graphs")
@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (STAGE, f"{STAGE}\n        len([])", []),
        (STAGE, f"{STAGE}\n        self.watermark.advance()", [NEW_STAGE]),
        (
            "def prepare_attn(",
            "def prepare_attention(",
            ["GPUModelRunner.prepare_attn no longer exists"],
        ),
    ],
    ids=["a builtin", "a new stage", "a renamed stage"],
)
def test_a_stage_that_a_replay_would_skip(problems, old, new, expected):
    ours = "vllm/v1/worker/gpu/step_graphs/stages.py"
    assert problems(ours, "vllm/v1/worker/gpu/model_runner.py", old, new) == expected


@pytest.mark.parametrize(
    ("code", "is_reported"),
    [
        ("def f(x): return x.wait_for_all", True),
        ("import torch; torch.cuda.wait_for_all", False),
        ("from vllm.triton_utils import tl; tl.extra.wait_for_all", False),
        ("def f(self): return self.wait_for_all", True),
        ("def f(self): self.wait_for_all = 1; return self.wait_for_all", False),
        ("dict(stock='stock')", False),
    ],
)
def test_a_lost_name_that_means_something_else_here(tmp_path, code, is_reported):
    append(tmp_path / "base/vllm/gone.py", "stock = 0\nwait_for_all = 0\n")
    for tree in ("base", "target"):
        append(tmp_path / tree / "vllm/__init__.py", "")
        append(tmp_path / tree / "vllm/triton_utils.py", "tl = None\n")
        append(tmp_path / tree / "vllm/ours.py", f"{code}\n")
    found = find_problems("vllm/ours.py", tmp_path / "target", tmp_path / "base")
    assert bool(found) == is_reported


def test_a_failure_of_the_analysis_on_one_name_spares_the_others(trees, monkeypatch):
    def goto(script, line, column):
        if line == 1:
            raise KeyError("copy.py")
        return real(script, line, column)

    target, base = trees
    append(target / "vllm/ours.py", "from vllm import envs\nfrom vllm import gone\n")
    real, comparison = jedi.Script.goto, Comparison(target, base, ["vllm/ours.py"])
    monkeypatch.setattr(jedi.Script, "goto", goto)
    problems = comparison.of("vllm/ours.py")
    assert [each.message for each in problems] == ["cannot import vllm.gone"]
    (note,) = map(str, comparison.unchecked)
    assert note.startswith("vllm/ours.py:1: from vllm import envs was not checked")
