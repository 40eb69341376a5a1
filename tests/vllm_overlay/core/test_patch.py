# SPDX-License-Identifier: Apache-2.0
"""Reading patch files, and the rules that the shipped ones follow."""

import time

import pytest

from tests.sandbox import PATCHES, SERIES, STOCK
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.patch import SHIM, load_patch

MOE = next(patch for patch in PATCHES if patch.name == "moe-dispatch")
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "trimmed": lambda text: text.replace(" \n", "\n").encode(),
    "padded": lambda text: text.replace("\n", "  \n").encode(),
    "blank lines around": lambda text: f"\n\n{text}\n\n".encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def load(tmp_path):
    def load(data):
        path = tmp_path / "0002-moe-dispatch.patch"
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return load_patch(path)

    return load


@pytest.mark.parametrize("how", SAVED_AS)
def test_reads_a_patch_however_it_was_saved(load, how):
    patch = load(SAVED_AS[how](MOE.text))
    assert (patch.diffs, patch.ships) == (MOE.diffs, MOE.ships)
    assert patch.requires == ("overlay-hooks",)


def test_refuses_a_patch_cut_at_any_byte(load):
    for length in range(MOE.text.rindex("\n-- \n") + 1):
        with pytest.raises(OverlayError, match=r"0002-moe-dispatch\.patch: .*Restore"):
            load(MOE.text[:length])


@pytest.mark.parametrize(
    "path",
    ["vllm/../torch/x.py", "../x.py", "/etc/x", "CMakeLists.txt", "vllm2/x.py", "vllm"],
)
def test_refuses_paths_outside_the_package(load, path):
    for old in (MOE.diffs[0].path, MOE.ships[0]):
        with pytest.raises(OverlayError, match="outside the vllm package"):
            load(MOE.text.replace(old, path))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("new file mode 120000", "is a link, which is not supported"),
        ("copy from vllm/x.py\ncopy to vllm/y.py", "is a copy, which is not supported"),
        ("old mode 100644", "truncated or malformed"),
        ("rename from vllm/x.py", "truncated or malformed"),
    ],
)
def test_refuses_links_copies_and_half_a_header(load, header, expected):
    with pytest.raises(OverlayError, match=expected):
        load(MOE.text.replace("\nindex ", f"\n{header}\nindex ", 1))


def test_refuses_a_huge_patch_without_reading_it(tmp_path):
    path = tmp_path / "0001-huge.patch"
    with path.open("wb") as file:
        file.truncate(64 << 30)
    start = time.monotonic()
    with pytest.raises(OverlayError, match="limit of 8 MiB"):
        load_patch(path)
    assert time.monotonic() - start < 2


def test_each_overlay_file_is_shipped_by_one_patch_and_hides_nothing():
    files = [
        str(path.relative_to(SERIES.overlay))
        for path in (SERIES.overlay / "vllm").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    ]
    shipped = [path for patch in PATCHES for path in patch.ships]
    assert sorted(files) == sorted([SHIM, *shipped])
    for path in shipped:
        assert not (STOCK.parent / path).exists()
        assert "vllm_overlay" not in (SERIES.overlay / path).read_text()


def test_each_patch_is_in_the_series_and_says_when_to_drop_it():
    assert sorted(SERIES.directory.glob("*.patch")) == list(
        SERIES.for_version(SERIES.base_version()).patch_files().values()
    )
    assert all("Drop this patch when" in patch.text for patch in PATCHES)
