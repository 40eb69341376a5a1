# SPDX-License-Identifier: Apache-2.0
"""A vLLM that is no supported release, and that only some patches fit."""

import json
from pathlib import Path

import pytest

from tests.repos import append, one_line_diff
from tests.sandbox import RELEASE, SERIES, error_of
from vllm_overlay.core.tree import MANIFEST

KERNEL = "vllm/model_executor/layers/fused_moe/modular_kernel.py"
NIGHTLY = f"{RELEASE}.post1.dev7+g1a2b"


def damage(sandbox, name):
    """Empty the file that a patch edits first."""
    text = sandbox.patch(name).read_text()
    (sandbox.site / "vllm" / text.split("\n--- a/vllm/")[1].split()[0]).write_text("")


@pytest.fixture
def nightly(sandbox):
    sandbox.set_version(NIGHTLY)
    kernel = sandbox.site / KERNEL
    kernel.write_text(kernel.read_text().replace("impl.apply(", "impl.go("))
    damage(sandbox, "rocm-dense-decode")
    return sandbox


def states(report):
    return {row["name"]: row["state"] for row in report["patches"]}


@pytest.mark.parametrize("consent", [0, 1])
def test_status_lists_every_patch_that_does_not_fit(nightly, consent):
    done = nightly.cli("status", "--json", check=False, ALLOW_UNTESTED=consent)
    found = states(json.loads(done.stdout))
    assert found["moe-dispatch"] == found["rocm-dense-decode"] == "conflicting"
    assert found["overlay-hooks"] == "applied"
    expected = "DISABLE=moe-dispatch,rocm-dense-decode" if consent else "is installed"
    assert expected in error_of(done)


def test_a_patch_that_is_blocked_still_shows_a_conflict_of_its_own(nightly):
    damage(nightly, "overlay-hooks")
    done = nightly.cli("status", "--json", check=False, ALLOW_UNTESTED=1)
    found = states(json.loads(done.stdout))
    assert (found["moe-dispatch"], found["metrics"]) == ("conflicting", "blocked")


@pytest.mark.parametrize(
    "version", ["0.1.dev9876+g1a2b", f"{SERIES.releases()[-1]}.post1.dev900"]
)
def test_a_build_gets_the_patches_that_fit_whatever_it_is_called(sandbox, version):
    expected = states(sandbox.status())
    sandbox.set_version(version)
    assert states(sandbox.status(ALLOW_UNTESTED=1)) == expected


def test_with_consent_they_are_left_out_and_named(nightly):
    mine = nightly.root / "mine"
    append(nightly.site / "vllm/a.py", "a\n")
    diff = one_line_diff("vllm/a.py", "a", "b")
    append(mine / "fix.patch", f"Requires: moe-dispatch\n\n{diff}")
    settings = {"ALLOW_UNTESTED": "partial", "PATCHES": mine}
    tree = Path(nightly.cli("build", **settings).stdout.strip())
    manifest = json.loads((tree / MANIFEST).read_text())
    assert manifest["left_out"]["moe-dispatch"] == "conflicting"
    assert manifest["left_out"]["fix"] == "blocked"
    assert "context-buckets" in manifest["patches"]
    assert (tree / KERNEL).read_text() == (nightly.site / KERNEL).read_text()
    assert not (tree / "vllm/model_executor/layers/fused_moe/dispatch").exists()

    log = nightly.python("-c", "import vllm", check=False, **settings).stderr
    assert f"running without moe-dispatch: hunk 2 of {KERNEL}" in log
    assert "; conflicting: moe-dispatch, rocm-dense-decode; blocked: " in log


def test_that_consent_has_limits(nightly):
    partial = {"ALLOW_UNTESTED": "partial"}
    message = nightly.refusal(REQUIRE="moe-dispatch", **partial)
    assert "needs moe-dispatch, which is conflicting" in message
    append(nightly.root / "mine/fix.patch", one_line_diff("vllm/a.py", "a", "b"))
    message = nightly.refusal(PATCHES=nightly.root / "mine", **partial)
    assert message.startswith("patch fix does not apply")
    nightly.set_version(RELEASE)
    assert "Install an unmodified" in nightly.refusal(**partial)
