# SPDX-License-Identifier: Apache-2.0
"""Layers that vLLM has loaded, called eagerly and traced, against their checkpoints.

With no GPU, the kernel's CUDA source runs on the CPU. Stock's kernels do not, so a
larger call is held to the arguments that stock would pass.
"""

import json

import pytest

from tests import older_builds
from tests.integration.linear_gemv.cases import CASES
from tests.integration.moe_block.loading import run_module
from tests.marks import full, needs_patch

pytestmark = needs_patch("linear-gemv")
# Rounding the output to BF16 gives 0.002.
TOLERANCE = 0.004
QUICK = ("fp8-channel", "awq", "nvfp4", "awq-marlin")
ON_MARLIN = [name for name in CASES if "marlin" in name]
OTHER_ORDER = "vLLM's kernel reads the bias in another order"


def measure(work, *names, **variables):
    module = "tests.integration.linear_gemv.measure"
    run_module(module, work / "results.json", *names, **variables)
    results = json.loads((work / "results.json").read_text())
    for name in names:
        assert "failure" not in results[name], results[name]["failure"]
    return results


@pytest.mark.parametrize(
    ("names", "variables"),
    [
        pytest.param(QUICK, {}, id="common"),
        full(sorted(CASES.keys() - QUICK), {}, id="others"),
        *(
            full(ON_MARLIN, older_builds.variables(each), id=f"sm_{each}")
            for each in older_builds.CAPABILITIES
        ),
    ],
)
def test_few_tokens_get_the_checkpoints_product_and_many_stocks(
    tmp_path, names, variables
):
    for name, result in measure(tmp_path, *names, **variables).items():
        print(name, result)
        case = CASES[name]
        assert (result["format"], result["kernel"]) == (case.format, case.kernel)
        assert result["calls"] == len(result["errors"])
        assert all(error < TOLERANCE for error in (result["trial"], *result["errors"]))
        assert result.get("inaccuracy") is None
        assert result["many are stock's"]
        if "Cutlass" not in case.kernel and case.changes.get("attention_bias", True):
            assert result["checks of the bias"] == [None, OTHER_ORDER]


@pytest.mark.full
def test_padded_weights_run_stock(tmp_path):
    result = measure(tmp_path, "padded")["padded"]
    assert "HummingLinearKernel has padded their weights" in result["log"]
    assert result["calls"] == 0 and result["many are stock's"]
