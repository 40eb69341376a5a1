# SPDX-License-Identifier: Apache-2.0
"""A warm start compiles no CUDA source, and never loads a stale or damaged binary."""

from unittest import mock

import pytest

from vllm.model_executor.kernels.jit import nvrtc
from vllm_overlay.harness.cpu_cuda import h200

SOURCE = '#include <a.cuh>\nextern "C" __global__ void put(int* to) { *to = kValue; }'


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Give the binary, and whether NVRTC ran for it."""

    def run(value=1, source=SOURCE):
        (tmp_path / "a.cuh").write_text(f"constexpr int kValue = {value};")
        with mock.patch.object(nvrtc, "_compile", wraps=nvrtc._compile) as compiler:
            return nvrtc.Program(source, [tmp_path], h200()).binary, compiler.called

    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return run


def test_only_a_change_of_the_source_or_a_header_compiles(build):
    binary, _ = build()
    assert build() == (binary, False)
    assert build(value=2)[0] != binary
    assert build(source=SOURCE.replace("put", "set"))[0] != binary


@pytest.mark.parametrize("length", [0, 32, -1])
def test_a_damaged_file_is_replaced(build, tmp_path, length):
    binary, _ = build()
    (path,) = tmp_path.glob("cache/overlay/kernels/*")
    path.write_bytes(path.read_bytes()[:length])
    assert [build(), build()] == [(binary, True), (binary, False)]


def test_it_works_without_a_cache_that_it_can_write(build, tmp_path):
    (tmp_path / "cache").touch()
    assert b"put" in build()[0]
