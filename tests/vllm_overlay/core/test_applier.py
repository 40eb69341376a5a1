# SPDX-License-Identifier: Apache-2.0
"""The strict applier, with `git apply` as the reference."""

import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from vllm_overlay.core.applier import apply_diff
from vllm_overlay.core.diff import parse_diff
from vllm_overlay.core.errors import OverlayError

# Few distinct lines, so that context repeats and hunks have rival places to land.
LINES = st.sampled_from(
    ["a\n", "b\n", "c\n", "\n", "-- \n", "@@ x\n", "é\f\n", "d\r\n"]
)
FILES = st.lists(LINES, min_size=1, max_size=40)
EDITS = st.lists(
    st.tuples(st.integers(0, 40), st.integers(0, 2), st.lists(LINES, max_size=3)),
    max_size=4,
)


def edited(lines, edits):
    lines = list(lines)
    for start, removed, added in edits:
        lines[start : start + removed] = added
    return "".join(lines)


def git(directory, *arguments, stdin=None):
    return subprocess.run(
        ["git", "-c", "core.autocrlf=false", *arguments],
        cwd=directory,
        input=stdin,
        capture_output=True,
    )


def git_diff(before, after, context=3):
    with tempfile.TemporaryDirectory() as directory:
        for side, text in (("a", before), ("b", after)):
            Path(directory, side).mkdir()
            if text is not None:
                Path(directory, side, "f").write_bytes(text.encode())
        options = ("--no-index", "--src-prefix=", "--dst-prefix=", f"-U{context}")
        return git(directory, "diff", *options, "a", "b").stdout.decode()


def git_apply(patch, text):
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "f")
        file.write_bytes(text.encode())
        done = git(directory, "apply", "--whitespace=nowarn", stdin=patch.encode())
        return "refused" if done.returncode else file.read_bytes().decode()


def our_apply(patch, text):
    try:
        (diff,) = parse_diff(patch)
        return apply_diff(diff, text)
    except OverlayError:
        return "refused"


@settings(max_examples=400)
@given(FILES, EDITS, EDITS, st.integers(1, 3))
def test_agrees_with_git_on_a_file_that_has_drifted(lines, change, drift, context):
    patch = git_diff("".join(lines), edited(lines, change), context)
    assume(patch)
    target = edited(lines, drift)
    assert our_apply(patch, target) == git_apply(patch, target)


@given(FILES, EDITS, st.sampled_from(["", "end"]), st.sampled_from(["", "end"]))
def test_applies_and_reverses_its_own_diff(lines, change, old_end, new_end):
    before, after = "".join(lines) + old_end, edited(lines, change) + new_end
    assume(before != after)
    (diff,) = parse_diff(git_diff(before, after))
    assert apply_diff(diff, before) == after
    assert apply_diff(diff.reverse(), after) == before


def test_creates_and_deletes_files():
    (diff,) = parse_diff(git_diff(None, "a\nb\n"))
    assert apply_diff(diff, None) == "a\nb\n"
    assert apply_diff(diff.reverse(), "a\nb\n") is None
    with pytest.raises(OverlayError, match="f already exists"):
        apply_diff(diff, "")
    with pytest.raises(OverlayError, match="hunk 1 of f"):
        apply_diff(diff.reverse(), "a\nb\nmine\n")


def test_allows_an_offset_but_no_fuzz():
    before = "".join(f"{n}\n" for n in range(20))
    after = before.replace("10\n", "ten\n")
    patch = git_diff(before, after)
    assert our_apply(patch, "new\n" + before) == "new\n" + after
    assert our_apply(patch, before.replace("\n7\n", "\n7 \n")) == "refused"
