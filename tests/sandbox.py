# SPDX-License-Identifier: Apache-2.0
"""A private copy of the patch set and of the installed vLLM, for tests to damage."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_overlay.core.install import Install
from vllm_overlay.core.patch import load_patch
from vllm_overlay.core.payload import VENDORED, payload_of
from vllm_overlay.core.series import Series

RELEASE = Install.find().version().partition("+")[0]
# The patches for the installed vLLM, which need not be the newest.
SERIES = Series.default().for_version(RELEASE)
ROOT = SERIES.overlay.parent
PATCHES = [load_patch(path) for path in SERIES.patch_files().values()]
PATCHED_FILES = sorted({diff.path for patch in PATCHES for diff in patch.diffs})
PAYLOADS = [payload_of(patch, SERIES) for patch in PATCHES]
# The same for a wheel, which has no cmake/ and holds the vendored packages.
INSTALLED_FILES = sorted(
    {diff.path for payload in PAYLOADS for diff in payload.diffs}
    | {f"{VENDORED}/{name}/__init__.py" for each in PAYLOADS for name in each.packages}
)
STOCK = Install.find().package


def clean_environment(**overrides):
    """This process's environment, without what the overlay has put into it."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if "VLLM_OVERLAY_" not in name and name != "PYTHONSAFEPATH"
    }
    entries = kept.get("PYTHONPATH", "").split(os.pathsep)
    others = [entry for entry in entries if entry and entry != str(SERIES.overlay)]
    kept["PYTHONPATH"] = os.pathsep.join(others)
    return kept | {name: str(value) for name, value in overrides.items()}


def run(*command, env=None, cwd=None, check=True, input=None):
    done = subprocess.run(
        [str(word) for word in command],
        env=clean_environment() if env is None else env,
        cwd=cwd,
        input=input,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def sanitized(tool, *command):
    """The command under compute-sanitizer, with exit status 86 for a finding."""
    program = shutil.which("compute-sanitizer")
    if program is None:
        pytest.skip("needs compute-sanitizer")
    return program, f"--tool={tool}", "--error-exitcode=86", *command


def error_of(done):
    """The message of a run that must have failed briefly, with no traceback."""
    assert done.returncode == 1, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    assert done.stderr.count("vllm-overlay: error: ") == 1, done.stderr
    return done.stderr.partition("vllm-overlay: error: ")[2]


def replace(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def snapshot(directory):
    """Every file's contents, by its relative path."""
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not {"__pycache__", ".git"} & set(path.parts)
    }


def save_as_on_windows(directory):
    for path in filter(Path.is_file, directory.rglob("*")):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))


def copy_patch_set(target):
    for name in ("overlay", "patches"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, target / name, ignore=ignore)


class Sandbox:
    """The install holds only the files that patches read, until `complete`."""

    def __init__(self, root):
        self.root = root
        self.overlay = root / "project" / "overlay"
        self.patches = root / "project" / "patches"
        self.site = root / "site"
        self.cache = root / "cache"
        copy_patch_set(root / "project")
        for path in ("vllm/__init__.py", "vllm/_version.py", *INSTALLED_FILES):
            (self.site / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(STOCK.parent / path, self.site / path)

    def complete(self):
        def copy(source, target):
            (os.symlink if ".so" in source else shutil.copy2)(source, target)

        shutil.copytree(
            STOCK, self.site / "vllm", copy_function=copy, dirs_exist_ok=True
        )

    def patch(self, name):
        return Series(self.overlay, RELEASE).patch_files()[name]

    def set_version(self, version):
        text = f"__version__ = version = {version!r}\n"
        (self.site / "vllm/_version.py").write_text(text)

    def environment(self, **settings):
        """Keywords name the overlay's variables: `DISABLE="all"`."""
        named = {f"VLLM_OVERLAY_{name}": value for name, value in settings.items()}
        variables = clean_environment(**{"VLLM_OVERLAY_CACHE": self.cache} | named)
        path = [str(self.overlay), str(self.site), variables["PYTHONPATH"]]
        return variables | {"PYTHONPATH": os.pathsep.join(filter(None, path))}

    def python(self, *arguments, check=True, **settings):
        env = self.environment(**settings)
        return run(sys.executable, *arguments, env=env, cwd=self.root, check=check)

    def cli(self, *arguments, check=True, **settings):
        return self.python("-m", "vllm_overlay", *arguments, check=check, **settings)

    def status(self, **settings):
        return json.loads(self.cli("status", "--json", **settings).stdout)

    def refusal(self, **settings):
        """Why `import vllm` stops. It must leave nothing in the cache."""
        message = error_of(self.python("-c", "import vllm", check=False, **settings))
        assert self.entries() == []
        return message

    def entries(self):
        return sorted(path for path in self.cache.glob("*") if path.name != ".lock")


def install_absent_gpu(directory):
    """Return the PYTHONPATH entries that give vLLM a platform with no hardware."""
    plugin = Path(directory, "absent_gpu-0.dist-info")
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: absent-gpu\nVersion: 0\n")
    entry = "[vllm.platform_plugins]\nabsent_gpu = absent_gpu:register\n"
    (plugin / "entry_points.txt").write_text(entry)
    return [ROOT / "tests/integration/cluster", directory]
