# SPDX-License-Identifier: Apache-2.0
"""Patch states, the digest, and the errors that stop `import vllm`."""

import ast
import shutil
from pathlib import Path

import pytest

from tests.sandbox import PATCHES, RELEASE, SERIES, replace, run, save_as_on_windows
from vllm_overlay.core.install import Install
from vllm_overlay.core.merge import merge
from vllm_overlay.core.series import Series
from vllm_overlay.core.settings import Settings

MODULAR_KERNEL = "vllm/model_executor/layers/fused_moe/modular_kernel.py"
PLAN = "vllm/model_executor/layers/fused_moe/dispatch/plan.py"


def states(status):
    return {row["name"]: (row["state"], row["reason"]) for row in status["patches"]}


def test_status_reports_every_patch_and_builds_nothing(sandbox):
    status = sandbox.status()
    assert list(status)[:4] == ["vllm_version", "digest", "tree", "patches"]
    assert status["supported_releases"] == SERIES.releases()
    assert status["vllm_version"] == RELEASE
    assert states(status) == {patch.name: ("applied", "") for patch in PATCHES}
    assert not sandbox.cache.exists()
    text = sandbox.cli("status").stdout
    assert all(each in text for each in (status["digest"], *SERIES.releases()))


def test_disabling_a_patch_disables_those_that_require_it(sandbox):
    found = states(sandbox.status(DISABLE=" overlay-hooks, "))
    assert found["overlay-hooks"] == ("disabled", "disabled by VLLM_OVERLAY_DISABLE")
    assert found["moe-dispatch"] == (
        "disabled",
        "requires overlay-hooks, which is disabled",
    )


def test_digest_follows_the_patches_and_their_files(sandbox):
    digests = [sandbox.status()["digest"]]
    digests.append(sandbox.status(DISABLE="moe-dispatch")["digest"])
    replace(sandbox.patch("moe-dispatch"), "faster kernel.", "better kernel.")
    digests.append(sandbox.status()["digest"])
    replace(sandbox.overlay / PLAN, "import torch", "import torch  # edited")
    digests.append(sandbox.status()["digest"])
    assert len(set(digests)) == 4


def test_a_patch_set_saved_on_windows_has_the_same_digest(sandbox):
    before = sandbox.status()
    replace(sandbox.patches / "series", ".patch\n", ".patch  \n\n ")
    save_as_on_windows(sandbox.patches)
    assert sandbox.status() == before


def test_a_local_build_of_the_base_version_is_accepted(sandbox):
    sandbox.set_version(f"{RELEASE}+rocm7.g1a2b")
    assert sandbox.status()["digest"]


@pytest.mark.parametrize(
    "version", [f"{RELEASE}.1", f"{RELEASE}rc1", f"{RELEASE}.post1"]
)
def test_another_version_needs_consent(sandbox, version):
    sandbox.set_version(version)
    message = sandbox.refusal()
    assert f"{version} is installed" in message
    assert all(release in message for release in SERIES.releases())
    assert "VLLM_OVERLAY_ALLOW_UNTESTED=1" in message
    assert sandbox.status(ALLOW_UNTESTED=1)["digest"]
    assert sandbox.status(DISABLE="all")["digest"] is None


def test_a_hunk_that_does_not_match_is_named(sandbox):
    text = (sandbox.site / MODULAR_KERNEL).read_text()
    (sandbox.site / MODULAR_KERNEL).write_text(text.replace("impl.apply(", "impl.go("))
    message = sandbox.refusal(ALLOW_UNTESTED=1)
    assert f"hunk 2 of {MODULAR_KERNEL}" in message
    assert "VLLM_OVERLAY_DISABLE=moe-dispatch" in message
    assert sandbox.status(DISABLE="moe-dispatch")["digest"]


def test_a_truncated_patch_is_named_and_can_be_left_out(sandbox):
    path = sandbox.patch("moe-dispatch")
    path.write_text(path.read_text().partition("+                w2,")[0])
    message = sandbox.refusal()
    assert f"{path.name}: hunk 2 of {MODULAR_KERNEL} is truncated" in message
    assert sandbox.status(DISABLE="moe-dispatch")["digest"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("0099-gone.patch", "lists 0099-gone.patch, which is missing"),
        ("0099-moe-dispatch.patch", "lists moe-dispatch twice"),
        ("../0099-far.patch", "in the same directory"),
    ],
)
def test_a_bad_series_line_is_named(sandbox, line, expected):
    with (sandbox.patches / "series").open("a") as series:
        print(line, file=series)
    assert expected in sandbox.refusal()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Requires: overlay-hooks", "Requires: nothing", "requires nothing"),
        ("dispatch/plan.py", "dispatch/gone.py", "gone.py, which is missing"),
        (MODULAR_KERNEL, "vllm/../x.py", "outside the vllm package"),
    ],
)
def test_a_bad_patch_is_named(sandbox, old, new, expected):
    path = sandbox.patch("moe-dispatch")
    path.write_text(path.read_text().replace(old, new))
    assert expected in sandbox.refusal()


def test_an_unknown_name_lists_the_known_ones(sandbox):
    message = sandbox.refusal(DISABLE="moe_dispatch")
    assert "names moe_dispatch" in message
    assert "overlay-hooks, moe-dispatch" in message


def test_our_files_never_replace_installed_ones(sandbox):
    (sandbox.site / "vllm/overlay_envs.py").write_text("theirs = 1\n")
    assert "already has another file of that name" in sandbox.refusal()


def test_a_patch_that_the_install_has_is_upstream(sandbox):
    patch = sandbox.patch("overlay-hooks")
    run("git", "apply", "--include=vllm/*", patch, cwd=sandbox.site)
    shutil.copy(sandbox.overlay / "vllm/overlay_envs.py", sandbox.site / "vllm")
    found = states(sandbox.status())
    assert found["overlay-hooks"][0] == "upstream"
    assert found["moe-dispatch"][0] == "applied"


@pytest.mark.parametrize("patch", PATCHES, ids=lambda patch: patch.name)
def test_a_patch_needs_only_those_that_it_requires(patch):
    """For its hunks, and for the modules that its own import as they load."""
    needed = {patch.name}
    for each in reversed(PATCHES):
        needed.update(each.requires if each.name in needed else ())
    others = [each for each in PATCHES if each.name not in needed]
    settings = Settings(tuple(each.name for each in others), Path(), False)
    merged = merge(Series.default(), Install.find(), settings)
    assert set(merged.names("applied")) == needed
    absent = {path for each in others for path in each.ships} - merged.changes.keys()
    for path in (path for path in patch.ships if path.endswith(".py")):
        for node in ast.parse(merged.changes[path]).body:
            if isinstance(node, ast.ImportFrom):
                assert f"{node.module.replace('.', '/')}.py" not in absent, path


def test_the_kernel_patches_stand_apart_and_only_one_edits_the_worker():
    assert not any("moe-dispatch" in patch.requires for patch in PATCHES)
    worker = "vllm/v1/worker/gpu_worker.py"
    editors = [p.name for p in PATCHES for diff in p.diffs if diff.path == worker]
    assert editors == ["overlay-hooks"]
