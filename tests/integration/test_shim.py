# SPDX-License-Identifier: Apache-2.0
"""`import vllm` with the overlay on PYTHONPATH, in each kind of process and install."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.sandbox import SERIES, STOCK, Sandbox, clean_environment, error_of, run
from vllm_overlay.core.merge import current_merge

REPORT = """
import json, vllm, vllm.envs as envs
from vllm.config.utils import hash_factors
from vllm.platforms import current_platform
current_platform.validate_environ(hard_fail=True)
print(json.dumps({
    "file": vllm.__file__,
    "version": vllm.__version__,
    "digest": getattr(envs, "VLLM_OVERLAY_DIGEST", None),
    "key": hash_factors(envs.compile_factors()),
}))
"""

FAMILY = """
import multiprocessing, os, sys

def report():
    import vllm.envs
    return os.getpid(), vllm.envs.VLLM_OVERLAY_DIGEST

if __name__ == "__main__":
    print(*report(), flush=True)
    os.chdir(sys.argv[1])
    for method in ("spawn", "fork"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.apply(report), flush=True)
    from vllm.model_executor.models.registry import _run_in_subprocess
    print(*_run_in_subprocess(report))
"""


def environment(**variables):
    env = clean_environment(VLLM_OVERLAY_CACHE=os.environ["VLLM_OVERLAY_CACHE"])
    path = os.pathsep.join(filter(None, [str(SERIES.overlay), env["PYTHONPATH"]]))
    return env | {"PYTHONPATH": path} | variables


def report(env, *prefix):
    done = run(*prefix, sys.executable, "-c", REPORT, env=env, cwd="/")
    return json.loads(done.stdout.splitlines()[-1])


def test_every_process_runs_the_patches_and_says_so_once(tmp_path):
    script = tmp_path / "family.py"
    script.write_text(FAMILY)
    env = environment()
    # A relative PYTHONPATH must survive the parent's change of directory.
    env["PYTHONPATH"] = env["PYTHONPATH"].replace(str(SERIES.overlay), "overlay")
    done = run(sys.executable, script, tmp_path, env=env, cwd=SERIES.overlay.parent)
    digest = current_merge().digest
    pids = re.findall(rf"^(\d+) {digest}$", done.stdout, re.M)
    assert len(set(pids)) == 4
    line = rf"^vllm-overlay \(pid (\d+)\): .*{digest}; applied: overlay-hooks, moe-d"
    # vLLM swallows the registry subprocess's output.
    assert re.findall(line, done.stderr, re.M) == pids[:3]


def test_compile_cache_key_follows_the_patch_set_and_all_is_stock():
    stock = report(clean_environment())
    assert Path(stock["file"]).parent.resolve() == STOCK
    off = report(environment(VLLM_OVERLAY_DISABLE="all"))
    assert Path(off.pop("file")).samefile(stock.pop("file"))
    assert off == stock
    full = report(environment())
    fewer = report(environment(VLLM_OVERLAY_DISABLE="moe-dispatch"))
    assert full["digest"] == current_merge().digest
    assert full["version"] == stock["version"]
    assert len({stock["key"], full["key"], fewer["key"]}) == 3


def test_a_mistyped_backend_stops_the_import():
    env = environment(VLLM_OVERLAY_MOE_BACKEND="gemm")
    done = run(sys.executable, "-c", "import vllm", env=env, check=False)
    assert done.returncode
    assert "Use one of auto, gemv, upstream" in done.stderr


def test_a_child_refuses_to_run_other_patches_than_its_parent(sandbox):
    sandbox.complete()
    edited = sandbox.overlay / "vllm/overlay_envs.py"
    parent = (
        "import subprocess, sys, vllm; "
        "print('# edited', file=open(sys.argv[1], 'a'), flush=True); "
        "sys.exit(subprocess.call([sys.executable, '-c', 'import vllm']))"
    )
    done = sandbox.python("-c", parent, edited, check=False)
    assert "Restart the parent process" in error_of(done)


def test_a_guarded_import_cannot_swallow_the_error(sandbox):
    code = "try:\n import vllm\nexcept Exception:\n pass"
    done = sandbox.python("-c", code, check=False, DISABLE="typo")
    assert "names typo" in error_of(done)


def test_threads_that_import_together_see_a_whole_package():
    code = (
        "from concurrent.futures import ThreadPoolExecutor as Pool\n"
        "def load(_):\n import vllm\n return id(vllm), vllm.__all__[0]\n"
        "print(len(set(Pool(8).map(load, range(8)))))"
    )
    done = run(sys.executable, "-c", code, env=environment())
    assert done.stdout.split()[-1] == "1"
    assert done.stderr.count("vllm-overlay (pid") == 1


def test_an_editable_install_is_found_through_its_finder(sandbox):
    sandbox.complete()
    (sandbox.site / "vllm/marker.py").write_text("SOURCE = 'checkout'\n")
    # What setuptools writes for `pip install -e`.
    from setuptools.command.editable_wheel import _finder_template

    mapping = {"vllm": str(sandbox.site / "vllm")}
    finder = _finder_template("editable_vllm", mapping, {})
    # An environment that has everything but the vLLM wheel.
    packages = sandbox.root / "packages"
    packages.mkdir()
    (packages / "finder.py").write_text(finder)
    for entry in STOCK.parent.iterdir():
        if entry.name.partition("-")[0] != "vllm":
            (packages / entry.name).symlink_to(entry)
    code = (
        "import os, sys; "
        "sys.path[:] = [sys.argv[2] if os.path.realpath(p) == sys.argv[1] else p "
        "for p in sys.path]; "
        "import finder; finder.install(); "
        "import vllm.marker, vllm.overlay_envs; print(vllm.marker.SOURCE)"
    )
    env = sandbox.environment()
    env["PYTHONPATH"] = env["PYTHONPATH"].replace(f"{os.pathsep}{sandbox.site}", "")
    done = run(sys.executable, "-c", code, STOCK.parent, packages, env=env)
    assert done.stdout.split()[-1] == "checkout"


def test_an_image_with_a_prebuilt_tree_runs_read_only_unprivileged_and_without_git():
    # Root ignores file modes, unless it gives up its capabilities.
    drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    prefix = [shutil.which(drop[0]) or drop[0], *drop[1:]] if os.geteuid() == 0 else []
    if prefix and run("sh", "-c", '"$@" true', "sh", *prefix, check=False).returncode:
        pytest.skip("cannot drop root's privileges here")
    with tempfile.TemporaryDirectory() as directory:
        image = Sandbox(Path(directory))
        image.complete()
        tree = Path(image.cli("build").stdout.strip())
        paths = [tree, *(path for path in tree.rglob("*") if not path.is_symlink())]
        assert all(path.stat().st_mode & 0o004 for path in paths)
        run("chmod", "-R", "a-w", directory)
        assert run(*prefix, "touch", image.cache / "x", check=False).returncode
        found = report(image.environment() | {"PATH": "/nonexistent"}, *prefix)
        assert found["file"] == str(tree / "vllm/__init__.py")
