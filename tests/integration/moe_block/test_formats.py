# SPDX-License-Identifier: Apache-2.0
"""Each format, converted by vLLM's default backend, against its checkpoint in FP32.

With no GPU, the kernels' CUDA source runs on the CPU, and so does Humming's. Marlin's
weights are then repacked by vLLM's reference for its operator.
"""

import json

import pytest

from tests import older_builds
from tests.integration.moe_block.cases import CASES
from tests.integration.moe_block.loading import HAS_CARD, run_module
from tests.marks import needs_block
from tests.sandbox import sanitized

pytestmark = needs_block
# Rounding the activations and the output to BF16 gives 0.003.
TOLERANCE = 0.005
QUICK = ("fp8-block", "bf16", "grouped", "gpt-oss", "v4-hash", "gptq", "awq", "nvfp4")
QUICK += ("awq-marlin", "awq-shared")
OF_OTHER_GPUS = ("bf16", "fp8-block", *(name for name in CASES if "marlin" in name))


def measure(work, names, *wrapper, **variables):
    module = "tests.integration.moe_block.measure"
    done = run_module(
        module, work / "results.json", *names, wrapper=wrapper, **variables
    )
    return json.loads((work / "results.json").read_text()), done


def check(name, result):
    assert "failure" not in result, result["failure"]
    case = CASES[name]
    assert (result["format"], result["backend"]) == (case.format, case.backend)
    assert result["parts"] == case.parts
    assert ("kSignAndSize" in result["layout"]) == case.is_narrow
    assert result["calls"] == len(result["errors"])
    assert max(result["errors"] + result["tilings"]) < TOLERANCE
    assert result["reference"] < 1e-5
    assert result["repeats"]
    if name in ("gpt-oss", "fp8-block"):
        assert result["split"][0] < TOLERANCE and result["split"][1]
    for size, fused in enumerate(result["fusions"]):
        assert fused != "wrong" and (fused is None) == (
            "gate" not in case.parts.split()
        )
        if fused is not None:
            assert ("norm in router" in fused) == (size == 0 and result["is_bf16"])
        assert name != "fp8-block" or "shared sum" in fused
    if HAS_CARD and case.has_stock:
        assert result["inaccuracy"] is None
        assert max(result["tied"]) < TOLERANCE
        for ours, stock in zip(result["errors"], result["stock"], strict=True):
            assert ours <= 1.1 * stock


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(QUICK, id="common"),
        pytest.param(sorted(CASES.keys() - QUICK), id="others", marks=pytest.mark.full),
    ],
)
def test_the_block_computes_what_the_checkpoint_says(tmp_path, names):
    results, _ = measure(tmp_path, names)
    for name in names:
        print(name, results[name])
        check(name, results[name])


@pytest.mark.full
@pytest.mark.parametrize("capability", older_builds.CAPABILITIES)
def test_so_does_the_build_for_other_gpus(tmp_path, capability):
    variables = older_builds.variables(capability)
    results, _ = measure(tmp_path, OF_OTHER_GPUS, **variables)
    for name in OF_OTHER_GPUS:
        check(name, results[name])
        assert len(results[name]["tilings"]) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("capability", [None, *older_builds.CAPABILITIES])
def test_compute_sanitizer_finds_nothing(tmp_path, tool, capability):
    wrapper = sanitized(tool, "--kernel-name=kns=moe_block")
    wrapper += ("--report-api-errors=no",)  # cuda.bindings asks for newer functions.
    variables = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "ONLY_FUSED": "1"}
    variables |= older_builds.variables(capability) if capability else {}
    names = OF_OTHER_GPUS if capability else CASES
    results, done = measure(tmp_path, names, *wrapper, **variables)
    assert all(max(each["errors"]) < TOLERANCE for each in results.values())
    assert " 0 errors" in done.stdout.splitlines()[-1].replace("(", " ")
