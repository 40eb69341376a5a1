# SPDX-License-Identifier: Apache-2.0
"""The shim as it is deployed: in volumes, under child processes, and in an emergency.

The install is an excerpt with an emptied `vllm/__init__.py`, so that it starts at once.
"""

import inspect
import shutil
import sys

import pytest

from tests.sandbox import error_of, run

# Where the package is, and whether this process applied the patches itself.
WHO = "import sys, vllm; print(vllm.__file__, 'vllm_overlay.core.merge' in sys.modules)"
FAMILY = f"""
import subprocess, sys
{WHO}
exec(sys.argv[1])
sys.stdout.flush()
sys.exit(subprocess.call([sys.executable, "-c", {WHO!r}], cwd="/"))
"""


@pytest.fixture(autouse=True)
def quick(sandbox):
    (sandbox.site / "vllm/__init__.py").write_text("")


def family(sandbox, meanwhile=""):
    lines = sandbox.python("-c", FAMILY, meanwhile).stdout.splitlines()
    return [line.rsplit(maxsplit=1) for line in lines]


def test_a_child_takes_its_parents_tree_without_merging(sandbox):
    (tree, merged), child = family(sandbox)
    assert tree.startswith(str(sandbox.cache))
    assert (merged, child) == ("True", [tree, "False"])


def test_a_child_builds_the_tree_again_if_it_is_gone(sandbox):
    parent, child = family(sandbox, f"import shutil; shutil.rmtree('{sandbox.cache}')")
    assert child == parent


def as_volume(directory, version):
    """Lay the directory out as Kubernetes does, or update it in the same way."""
    data, files = directory / "..data", directory / f"..{version}"
    if data.exists():
        old = data.resolve()
        shutil.copytree(old, files)
        data.unlink()
        shutil.rmtree(old)
    else:
        aside = directory.rename(directory.with_name("aside"))
        directory.mkdir()
        aside.rename(files)
        for entry in files.iterdir():
            (directory / entry.name).symlink_to(f"..data/{entry.name}")
    data.symlink_to(files.name)


@pytest.mark.parametrize("volumes", [["overlay", "patches"], [""]])
def test_kubernetes_volumes_that_are_updated_under_a_server(sandbox, volumes):
    directories = [sandbox.overlay.parent / name for name in volumes]
    digest = sandbox.status()["digest"]
    for directory in directories:
        as_volume(directory, 1)
    assert sandbox.status()["digest"] == digest
    update = f"import shutil, pathlib\n{inspect.getsource(as_volume)}\n"
    update += "".join(f"as_volume(pathlib.Path('{each}'), 2)\n" for each in directories)
    parent, child = family(sandbox, update)
    assert digest in parent[0] and child[0] == parent[0]


def test_an_overlay_that_is_reached_through_a_link(sandbox):
    digest = sandbox.status()["digest"]
    (link := sandbox.root / "link").symlink_to(sandbox.overlay)
    sandbox.overlay = link
    assert digest in family(sandbox)[1][0]


@pytest.mark.parametrize("damage", ["no series", "empty series", "no patches"])
def test_disabling_all_needs_no_patch_set(sandbox, damage):
    (sandbox.patches / "series").unlink()
    if damage == "empty series":
        (sandbox.patches / "series").touch()
    if damage == "no patches":
        shutil.rmtree(sandbox.patches)
    done = sandbox.python("-c", WHO, DISABLE=" ALL ")
    assert done.stdout.startswith(str(sandbox.site))


def test_with_no_home_it_asks_for_a_cache(sandbox):
    code = "import pwd; pwd.getpwuid = {}.__getitem__; import vllm"
    env = sandbox.environment(CACHE="")
    env = {n: v for n, v in env.items() if n not in ("HOME", "XDG_CACHE_HOME")}
    done = run(sys.executable, "-c", code, env=env, cwd=sandbox.root, check=False)
    assert "Set VLLM_OVERLAY_CACHE" in error_of(done)
    assert not (sandbox.root / "~").exists()


def test_an_old_python_gets_a_message(sandbox):
    code = "import sys; sys.version_info = (3, 10); import vllm"
    assert "needs Python 3.11" in error_of(sandbox.python("-c", code, check=False))


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("DSV4_PORTABLE", "True", "1"),
        ("DSV4_PORTABLE", "off", "0"),
        ("CONTEXT_BUCKETS", "ON", "auto"),
        ("CONTEXT_BUCKETS", "false", "off"),
        ("CONTEXT_BUCKETS", "2048,16384", "(2048, 16384)"),
        ("CONTEXT_BUCKETS", "16,384", "(16, 384)"),
    ],
)
def test_settings_as_people_type_them(sandbox, name, text, value):
    code = "from vllm.overlay_envs import overlay_variables as found; "
    code += f"print(found['VLLM_OVERLAY_{name}']())"
    done = sandbox.python("-c", code, ALLOW_UNTESTED="on", **{name: text})
    assert done.stdout == f"{value}\n"
    assert done.stderr.count("each comma starts another") == (text == "16,384")


@pytest.mark.parametrize(
    ("required", "disabled", "expected"),
    [
        ("moe_dispatch", "", "moe_dispatch, which is not a patch"),
        (
            "msa-planner, moe-dispatch",
            "overlay-hooks",
            "moe-dispatch, which is disabled",
        ),
        ("moe-dispatch", "readiness", "readiness, which is disabled"),
    ],
)
def test_a_required_patch_must_be_applied(sandbox, required, disabled, expected):
    assert expected in sandbox.refusal(REQUIRE=required, DISABLE=disabled)
    done = sandbox.python("-c", WHO, REQUIRE=required, DISABLE="all")
    assert done.stdout.startswith(str(sandbox.site))
