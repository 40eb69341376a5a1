# SPDX-License-Identifier: Apache-2.0
import pytest

from vllm.model_executor.layers.fused_moe.dispatch import table
from vllm.model_executor.layers.fused_moe.dispatch.shape import MoEShape
from vllm.overlay.device import current_device
from vllm_overlay.suites.moe_dispatch import table_file
from vllm_overlay.suites.moe_dispatch.inputs import make_weights


@pytest.fixture(scope="session")
def weights(device):
    return make_weights(MoEShape(16, 128, 256, 2), device)


@pytest.fixture
def calibrate(tmp_path, monkeypatch, weights):
    """Give this device a table that holds the shape of `weights`."""
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", str(tmp_path))

    def write(eager, captured, shape=weights.shape, deepgemm=range(0)):
        window = table.Window(eager, captured, deepgemm)
        return table_file.save(tmp_path, current_device().name, shape, window)

    return write
