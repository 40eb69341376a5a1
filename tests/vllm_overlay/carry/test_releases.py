# SPDX-License-Identifier: Apache-2.0
"""One patch set for several vLLM releases: serving, applying, exporting, rebasing."""

import json
import shutil

import pytest

from tests.repos import MATH, VERSION, Project, append, commit, excerpt, git, make_repo
from tests.sandbox import RELEASE, ROOT, SERIES, error_of, replace, run, snapshot
from tests.vllm_overlay.carry.drift import BASE_TAG, HELPER, HOOK, HOOKED, Drift
from vllm_overlay import __version__
from vllm_overlay.carry.patch_set.full_patch import load_releases
from vllm_overlay.carry.patch_set.versions import rendered_pages
from vllm_overlay.core.series import Series, version_order

NEW = "9.0.0"


class Two:
    """`first` differs between the installed release and 9.0.0. The rest are shared."""

    def __init__(self, drift):
        self.drift, self.project = drift, drift.project
        replace(drift.upstream / MATH, f"\n\n{HOOKED}", f"\n# near\n\n{HOOKED}")
        drift.release()
        assert drift.rebase("--write", f"v{NEW}").returncode == 0
        self.clones = 0

    def checkout(self, release, apply=True):
        self.clones += 1
        clone = self.drift.upstream.with_name(f"clone {self.clones}")
        git(clone.parent, "clone", "-qb", f"v{release}", self.drift.upstream, clone)
        if apply:
            self.project.script("apply", clone)
        return clone

    def patches(self):
        patches = self.project.root / "patches"
        return {str(file.relative_to(patches)) for file in patches.rglob("*.patch")}

    def status(self, release):
        install = self.checkout(release, apply=False)
        append(install / "vllm/_version.py", f"__version__ = {release!r}\n")
        done = self.project.cli("status", "--json", path=[install])
        rows = json.loads(done.stdout)["patches"]
        return {row["name"]: (row["state"], row["reason"]) for row in rows}


@pytest.fixture
def two(project, repo):
    return Two(Drift(project, repo))


def amend_third(checkout):
    append(checkout / VERSION, "# edited\n")
    commit(checkout, "Third, edited\n\nOverlay-Patch: third", "--amend")


def test_an_edit_goes_to_its_own_release_until_both_have_it(two):
    shared = two.patches()
    assert {each for each in shared if "/" in each} == {f"{RELEASE}/0001-first.patch"}
    for release, other in ((NEW, RELEASE), (RELEASE, NEW)):
        checkout = two.checkout(release)
        amend_third(checkout)
        said = two.project.cli("export", checkout).stdout
        assert f"The checkout is on vLLM {release}." in said
        first = release == NEW
        assert (f"third for vLLM {other} is unchanged" in said) == first
        assert two.patches() == shared | (
            {f"{other}/0003-third.patch"} if first else shared
        )
        theirs = two.checkout(other)
        assert (theirs / VERSION).read_text().endswith("# edited\n") != first
        assert git(theirs, "log", "-1", "--format=%s") == "Third, edited"


@pytest.mark.parametrize("release", [NEW, RELEASE])
def test_modules_are_shared(two, release):
    checkout = two.checkout(release, apply=False)
    two.project.script("apply", "--only", "first", checkout)
    append(checkout / "vllm/added.py", "# added\n")
    (checkout / HELPER).unlink()
    commit(checkout, "First\n\nOverlay-Patch: first", "--amend")
    assert "is unchanged" not in two.project.cli("export", checkout).stdout
    for each in (NEW, RELEASE):
        applied = two.checkout(each)
        assert (applied / "vllm/added.py").exists() and not (applied / HELPER).exists()
        assert HOOK in (applied / MATH).read_text()
        assert "Nothing changed" in two.project.cli("export", applied).stdout


@pytest.mark.parametrize(
    ("release", "other", "reason"),
    [
        (NEW, RELEASE, f"it needs vLLM {NEW} or later"),
        (RELEASE, NEW, f"it is written only for vLLM {RELEASE}"),
    ],
)
def test_a_new_patch_is_for_its_release_until_it_is_exported_from_the_other(
    two, release, other, reason
):
    def export_fourth(version):
        checkout = two.checkout(version)
        append(checkout / VERSION, "# fourth\n")
        commit(checkout, "Fourth\n\nOverlay-Patch: fourth")
        said = two.project.cli("export", checkout).stdout
        assert "Nothing changed" in two.project.cli("export", checkout).stdout
        return said

    before = two.patches()
    assert f"vLLM {other} does not get fourth" in export_fourth(release)
    assert two.status(release)["fourth"] == ("applied", "")
    assert two.status(other)["fourth"] == ("not-applicable", reason)
    lacking = two.checkout(other, apply=False)
    refused = two.project.script("apply", "--only", "fourth", lacking, check=False)
    assert reason in error_of(refused)
    assert f"fourth: not-applicable, because {reason}" in (
        two.project.script("apply", lacking).stdout
    )

    export_fourth(other)
    assert two.patches() == before | {"0004-fourth.patch"}
    assert two.status(release) == two.status(other)


def test_pruning_an_older_release_leaves_the_newest_whole(two):
    checkout = two.checkout(RELEASE, apply=False)
    two.project.script("apply", "--only", "third", checkout)
    two.project.cli("export", "--prune", checkout)
    assert {state for state, _ in two.status(NEW).values()} == {"applied"}
    states = [state for state, _ in two.status(RELEASE).values()]
    assert states == ["not-applicable", "not-applicable", "applied"]


def test_a_third_release_keeps_both_and_updates_the_docs_and_the_version(two):
    page = "vllm==1.2.3, <!-- releases -->?<!-- end releases -->, vllm-openai:v1.2.3.\n"
    append(two.project.root / "README.md", page)
    before = {each: snapshot(two.checkout(each)) for each in (RELEASE, NEW)}
    replace(two.drift.upstream / MATH, "# near", "# nearer")
    two.drift.release("v10.0.0")
    assert two.drift.rebase("--write", "v10.0.0").returncode == 0
    assert {each: snapshot(two.checkout(each)) for each in before} == before
    assert HOOK in (two.checkout("10.0.0") / MATH).read_text()
    assert (two.project.root / "README.md").read_text() == (
        f"vllm==10.0.0, <!-- releases -->10.0.0, {NEW} and {RELEASE}"
        "<!-- end releases -->, vllm-openai:v10.0.0.\n"
    )
    major, minor, _ = __version__.split(".")
    assert two.project.cli("--version").stdout == f"{major}.{int(minor) + 2}.0\n"


def test_an_older_release_is_added_from_the_nearest_and_the_newest_stays(two):
    git(two.drift.upstream, "tag", "v0.1.0", BASE_TAG)
    before = two.patches()
    assert two.drift.rebase("--write", "v0.1.0").returncode == 0
    assert json.loads(two.drift.report.read_text())["base"] == RELEASE
    assert Series(two.project.root / "overlay").releases() == [NEW, RELEASE, "0.1.0"]
    assert two.patches() == before
    assert two.status("0.1.0") == two.status(NEW)


@pytest.mark.parametrize("release", SERIES.releases())
def test_our_patches_go_onto_each_release_with_nothing_to_set(sdist, tmp_path, release):
    project = Project(tmp_path, every_release=True)
    # No tag and no version file: only the contents tell.
    repo = make_repo(excerpt(sdist(release), tmp_path / "vllm"))
    original, before = snapshot(repo), project.files()
    project.script("apply", repo)
    assert f"on vLLM {release}." in project.cli("export", repo).stdout
    assert project.files() == before
    shutil.rmtree(repo / ".git")
    project.script("apply", "--reverse", repo)
    assert snapshot(repo) == original


def test_our_releases_differ_only_in_their_edits_to_upstream_files():
    newest, *older = load_releases(SERIES).items()
    for release, entries in older:
        for name, file in SERIES.for_version(release).patch_files().items():
            ours, theirs = entries[name], newest[1].get(name)
            if theirs and file.parent.name == release:
                assert (ours.header, ours.ships) == (theirs.header, theirs.ships)
                assert ours.patch.diffs != theirs.patch.diffs


def test_the_docs_name_the_supported_releases():
    pages = rendered_pages(ROOT, SERIES.releases())
    assert b"<!-- releases -->" in pages["README.md"]
    assert [path for path in pages if (ROOT / path).read_bytes() != pages[path]] == []


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        *(("0.9.0+cu130", "0.9.0"), ("0.9.1.dev3+g12", "0.9.0"), ("0.1", "0.9.0")),
        *(("0.10.0rc1", "0.10.0"), ("1.0", "0.10.0"), ("unknown", "0.10.0")),
    ],
)
def test_an_untested_version_gets_the_nearest_release(tmp_path, installed, expected):
    append(tmp_path / "patches/base-version", "0.10.0\n")
    append(
        tmp_path / "patches/older-releases", "\ufeff# Still served\r\n 0.9.0 \r\n\r\n"
    )
    assert Series(tmp_path / "overlay").for_version(installed).release() == expected


def test_versions_sort_as_pip_sorts_them():
    ordered = ["0.9.0", "0.10.0rc1", "0.10.0", "0.10.0.post1", "0.10.1"]
    assert sorted(reversed(ordered), key=version_order) == ordered


def test_a_bad_release_is_named(sandbox):
    append(sandbox.patches / "older-releases", "../elsewhere\n")
    assert "lists '../elsewhere'" in sandbox.refusal()
    done = run(ROOT / "scripts/test.sh", "--vllm", "0.1", check=False)
    assert done.returncode == 1
    assert ", ".join(SERIES.releases()) in done.stderr
