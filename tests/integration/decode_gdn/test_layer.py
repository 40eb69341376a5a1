# SPDX-License-Identifier: Apache-2.0
"""The patched layer. With no GPU, only our kernel computes."""

import json

import pytest

from tests.integration.moe_block.loading import HAS_CARD, run_module
from tests.marks import full, needs_patch


@needs_patch("decode-gdn")
@pytest.mark.parametrize("model", ["tiny_qwen3_5", full("qwen4")])
def test_it_serves_plain_decodes_and_gives_stocks_result(tmp_path, model):
    run_module("tests.integration.decode_gdn.layer", tmp_path / "out.json", model)
    result = json.loads((tmp_path / "out.json").read_text())
    served = [name for name, count in result["calls"].items() if count]
    assert served == ["ours", "afterwards"] and not result["a prefill"]
    assert not result["refusal"]
    assert not HAS_CARD or max(result["errors"]) < 0.02
