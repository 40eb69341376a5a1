# SPDX-License-Identifier: Apache-2.0
"""The tiled route keeps to its budget, and tiles do not change its result."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm.model_executor.kernels.attention.dsa.decode_indexer import hooks
from vllm.model_executor.kernels.attention.dsa.decode_indexer.batch import Size
from vllm.model_executor.kernels.attention.dsa.decode_indexer.tiled import plan_tiles
from vllm_overlay.harness.timing import capture
from vllm_overlay.suites.dsv4_indexer.step import ROUNDING, Step, causal

MIB = 1 << 20
WORKSPACE = "VLLM_OVERLAY_INDEXER_WORKSPACE_MB"
on_gpu = pytest.mark.gpu


@pytest.mark.parametrize(
    ("mib", "keys", "tiles"),
    [(64, 76800, 3), (3, 6144, 6), (192, 76800, 1), (192, 262144, 4)],
)
def test_the_number_of_tiles(mib, keys, tiles):
    assert plan_tiles(Size(1, 6, keys, 512), mib * MIB).tiles == tiles


@given(
    st.integers(1, 64), st.integers(1, 8), st.integers(0, 262144), st.integers(0, 256)
)
def test_a_plan_covers_the_keys_within_the_budget(requests, rows, keys, mib):
    tiling = plan_tiles(Size(requests, rows, keys, 512), mib * MIB)
    padded = max(64, -(-keys // 64) * 64)
    if tiling is None:
        assert padded * 256 + min(padded, 1024) * rows * 256 > mib * MIB
    else:
        tile = tiling.tile_pages * 64
        assert (tiling.tiles - 1) * tile < padded <= tiling.tiles * tile
        assert tiling.requests * (padded + tile * rows) * 256 <= mib * MIB


@pytest.mark.parametrize(
    ("mib", "keys", "tiles"),
    [
        (2, 1980, 2),
        pytest.param(3, 6144, 6, marks=on_gpu),
        pytest.param(64, 76800, 3, marks=on_gpu),
    ],
)
def test_tiles_agree_with_one_tile(device, monkeypatch, mib, keys, tiles):
    step = Step([causal(keys * 4, 6)], device)
    scores, products = [], []
    select, bmm = hooks.select, torch.bmm
    monkeypatch.setattr(hooks, "select", lambda *a: scores.append(a[1]) or select(*a))
    monkeypatch.setattr(
        torch, "bmm", lambda *a, **k: products.append(len(a)) or bmm(*a, **k)
    )
    whole = step("tiled").clone()
    monkeypatch.setenv(WORKSPACE, str(mib))
    assert torch.equal(step("tiled"), whole)
    assert products.count(3) == 1 + tiles
    for found in scores:
        torch.testing.assert_close(
            found[5, :keys], step.scores(5), rtol=1e-5, atol=2e-3
        )
    if device == "cuda":
        graph, _ = capture([lambda: step("tiled")])
        step.indices.zero_()
        graph.replay()
        assert torch.equal(step.indices, whole)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [32768, 131072, 307200, 1 << 20])
@pytest.mark.parametrize(("mib", "requests"), [(192, 4), (96, 1), (3, 1)])
def test_peak_memory_stays_within_the_budget(monkeypatch, tokens, mib, requests):
    monkeypatch.setenv(WORKSPACE, str(mib))
    step = Step([causal(tokens, 6)] * requests, "cuda")
    step("tiled")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step("tiled")
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    # The final scores, which stock has too, and the queries in FP16.
    outside = requests * 6 * (tokens // 4 * 4.25 + 64 * 128 * 2)
    assert peak - outside <= mib * MIB
    assert step.error() < ROUNDING
