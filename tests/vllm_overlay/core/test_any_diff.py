# SPDX-License-Identifier: Apache-2.0
"""Whatever program wrote a patch, the tree is what git gives, or the merge refuses."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.repos import BARE, TESTER, append
from vllm_overlay.carry.patch_set.rendering import render
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.install import Install
from vllm_overlay.core.merge import merge
from vllm_overlay.core.patch import load_patch
from vllm_overlay.core.series import Series
from vllm_overlay.core.settings import Settings
from vllm_overlay.core.tree import MANIFEST, write_tree

# Few distinct lines, so that blocks repeat. Some look like parts of a diff.
LINE = st.sampled_from(
    ["a\n", " b\n", " c\n", "\n", "- \n", "-- x\n", "++ x\n", "é \n"]
)
NAME = st.sampled_from(["vllm/a.py", "vllm/b.py", "vllm/new/c d.py", 'vllm/é"\t.sh'])
FILE = st.tuples(st.lists(LINE, max_size=24).map("".join), st.booleans())
TREES = st.dictionaries(NAME, FILE, min_size=1)
EDITS = st.lists(
    st.one_of(
        st.tuples(
            st.just("edit"), NAME, st.integers(0, 24), st.lists(LINE, max_size=2)
        ),
        st.tuples(st.just("create"), NAME, FILE),
        st.tuples(st.just("rename"), NAME, NAME),
        st.tuples(st.sampled_from(["delete", "chmod", "unterminate"]), NAME),
    ),
    max_size=5,
)
# How to make the patch, and the -p with which git reads it.
PROGRAMS = [
    ("git diff HEAD~2", 1),
    ("git diff --no-prefix -U1 HEAD~2", 0),
    ("git -c diff.mnemonicPrefix=1 diff --patience --no-renames -U8 HEAD~2", 1),
    ("git -c core.quotePath=0 diff --full-index -M10 --stat -p HEAD~2", 1),
    ("git format-patch --stdout --cover-letter -2", 1),
    ("git log --reverse -p -2", 1),
    ("diff -ruN old new", 1),
    ("mv old/vllm vllm.orig; mv new/vllm .; TZ=PST8 diff -Naurp vllm.orig vllm", 0),
    ("mv new vllm; diff -rN -U2 old vllm", 1),
    ("git diff -U0 HEAD~2", 1),
]


def edited(tree, edits):
    tree = dict(tree)
    for kind, name, *more in edits:
        if kind == "create":
            tree[name] = more[0]
        elif name in tree:
            text, executable = tree.pop(name)
            lines = text.splitlines(keepends=True)
            if kind == "edit":
                lines[more[0] : more[0] + 1] = more[1]
            elif kind == "unterminate":
                lines.append("end")
            if kind != "delete":
                name = more[0] if kind == "rename" else name
                tree[name] = "".join(lines), executable != (kind == "chmod")
    return tree


def write(root, tree):
    shutil.rmtree(root / "vllm", ignore_errors=True)
    append(root / "vllm/_version.py", "__version__ = '1.0'\n")
    for name, (text, executable) in tree.items():
        append(root / name, text)
        (root / name).chmod(0o755 if executable else 0o644)


def read(root):
    files = {str(f.relative_to(root)): f for f in root.glob("vllm/**/*") if f.is_file()}
    return {
        name: (file.read_text(), os.access(file, os.X_OK))
        for name, file in files.items()
        if name not in (MANIFEST, "vllm/_version.py")
    }


def shell(command, directory, stdin=None):
    env = os.environ | BARE | TESTER
    return subprocess.run(
        command, shell=True, cwd=directory, env=env, input=stdin, capture_output=True
    )


def make_patch(work, program, trees):
    if "git" in program:
        for tree in trees:
            write(work, tree)
            shell("git init -q; git add -A; git commit -qm Edit --allow-empty", work)
    else:
        write(work / "old", trees[0])
        write(work / "new", trees[-1])
    return shell(program, work).stdout


def serve(work, tree, *patches):
    """The last patch's state and the served files."""
    append(work / "patches/base-version", "1.0\n")
    append(work / "patches/series", "")
    append(work / "patches/upstreamed", "former\n")
    (work / "set").mkdir()
    for number, patch in enumerate(patches):
        (work / f"set/p{number}.patch").write_bytes(patch)
    write(work / "site", tree)
    options = Settings((), work, False, (work / "set",))
    merged = merge(Series(work / "overlay"), Install(work / "site/vllm"), options)
    write_tree(merged, work / "tree")
    return merged.patches[-1].state, read(work / "tree")


def git_apply(work, tree, patch, options):
    write(work, tree)
    done = shell(f"git apply {options}", work, patch)
    return None if done.returncode else read(work)


@pytest.mark.parametrize(("program", "strip"), PROGRAMS)
@settings(max_examples=40)
@given(TREES, EDITS, EDITS, st.one_of(st.just([]), st.none(), EDITS))
def test_the_tree_is_what_git_gives(program, strip, tree, first, second, drift):
    """The install is the patch's base, its result (None), or has drifted."""
    trees = [tree, edited(tree, first), edited(tree, first + second)]
    installed = trees[-1] if drift is None else edited(tree, drift)
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        (work / "source").mkdir()
        patch = make_patch(work / "source", program, trees)
        assume(b"\n@@ " in patch or b"diff --git" in patch)
        expected = git_apply(work / "git", installed, patch, f"-p{strip}")
        try:
            state, served = serve(work, installed, patch)
        except OverlayError as error:
            # On its own base, it may refuse only what git would get wrong or refuse.
            is_fine = installed != tree or expected != trees[-1]
            assert is_fine or "then moves or deletes" in str(error)
            return
        if state == "upstream":
            assert (expected, served) == (None, installed)
            assert (
                git_apply(work / "git", installed, patch, f"-R -p{strip}") is not None
            )
        else:
            assert served == expected
            # This is the form in which `apply` and `rebase` hand it to git.
            again = render(load_patch(work / "set/p0.patch").diffs)
            assert git_apply(work / "git", installed, again, "") == expected


def between(tmp_path, *texts):
    """A patch from each text of one file to the next."""
    trees = [{"vllm/a.py": (text, False)} for text in texts]
    for number in range(1, len(texts)):
        (work := tmp_path / f"source{number}").mkdir()
        old, new = trees[number - 1 : number + 1]
        yield make_patch(work, "git diff HEAD~1", [old, new])


def test_a_patch_that_undoes_part_of_an_earlier_one_is_applied(tmp_path):
    text = "a = {}\n" + "\n" * 9 + "b = {}\n"
    stock, *later = (text.format(*values) for values in ("11", "22", "12"))
    patches = between(tmp_path, stock, *later)
    result = serve(tmp_path, {"vllm/a.py": (stock, False)}, *patches)
    assert result == ("applied", {"vllm/a.py": (later[-1], False)})


def test_its_lines_in_another_function_do_not_make_it_upstream(tmp_path):
    block = "def {}():\n" + " x\n" * 4 + " {}\n" + " y\n" * 4
    old, new, changed = (
        block.format("first", line) + block.format("second", "new")
        for line in ("old", "new", "other")
    )
    with pytest.raises(OverlayError, match="hunk 1 of"):
        serve(tmp_path, {"vllm/a.py": (changed, False)}, *between(tmp_path, old, new))
