# SPDX-License-Identifier: Apache-2.0
"""Git repositories made from vLLM's real source distributions."""

import os
import shutil
import sys

from tests.sandbox import (
    PATCHED_FILES,
    ROOT,
    SERIES,
    clean_environment,
    copy_patch_set,
    replace,
    run,
    snapshot,
)

# No identity, and no configuration at all.
BARE = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
TESTER = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "tester"), ("EMAIL", "tester@invalid"))
}
# The files that tests edit, besides those that the patches do.
VERSION, MATH = "vllm/version.py", "vllm/utils/math_utils.py"


def git(repo, *arguments, check=True):
    env = clean_environment(**BARE, **TESTER, GIT_EDITOR="true")
    command = ("git", "-c", "gc.auto=0", "-c", "core.compression=0", *arguments)
    return run(*command, env=env, cwd=repo, check=check).stdout.strip()


def commit(repo, message="Change", *options):
    git(repo, "add", "--all")
    git(repo, "commit", "--quiet", "--message", message, *options)
    return git(repo, "rev-parse", "HEAD")


def make_repo(directory):
    git(directory, "init", "--quiet", "--initial-branch=main")
    commit(directory, "Start")
    return directory


def excerpt(source, directory):
    """A few files of a release, for tests that need speed and not size."""
    for path in ("README.md", "vllm/__init__.py", VERSION, MATH, *PATCHED_FILES):
        if (source / path).exists():  # An older release lacks some.
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / path, directory / path)
    return directory


def append(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as output:
        output.write(text)


def state(repo):
    """HEAD, the index and the files."""
    views = (("rev-parse", "HEAD"), ("ls-files", "--stage"))
    return *(git(repo, *view) for view in views), snapshot(repo)


class Project:
    """A copy of this project, run as a user with no git identity would run it."""

    def __init__(self, root, every_release=False):
        """By default its patch set is for the installed vLLM alone."""
        self.root = root / "project"
        self.cache = root / "cache"
        self.variables = {}
        copy_patch_set(self.root)
        if not every_release:
            patches = self.root / "patches"
            for file in SERIES.patch_files().values():
                shutil.copy(file, patches)
            for name, file in SERIES.file_names().items():
                if name not in SERIES.patch_files():
                    (patches / file).unlink(missing_ok=True)
                    replace(patches / "series", f"{file}\n", "")
            for older in SERIES.releases()[1:]:
                shutil.rmtree(patches / older, ignore_errors=True)
            (patches / "older-releases").unlink(missing_ok=True)
            (patches / "base-version").write_text(f"{SERIES.release()}\n")
        shutil.copytree(ROOT / "scripts", self.root / "scripts")

    def environment(self, **more):
        own = {"PYTHON": sys.executable, "VLLM_OVERLAY_CACHE": self.cache}
        return clean_environment(**BARE | own | self.variables | more)

    def script(self, name, *arguments, check=True, cwd="/", **env):
        script = self.root / f"scripts/{name}.sh"
        return run(
            script, *arguments, env=self.environment(**env), cwd=cwd, check=check
        )

    def cli(self, *arguments, check=True, path=(), **env):
        env["PYTHONPATH"] = os.pathsep.join(map(str, [self.root / "overlay", *path]))
        command = (sys.executable, "-m", "vllm_overlay", *arguments)
        return run(*command, env=self.environment(**env), cwd="/", check=check)

    def files(self):
        return snapshot(self.root)


def one_line_diff(path, old, new):
    """What `diff -u` gives for a file of one line."""
    return f"--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n"
