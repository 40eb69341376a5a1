# SPDX-License-Identifier: Apache-2.0
"""The rows of `vllm-overlay check` for `rocm-dense-decode`."""

from collections.abc import Iterator
from itertools import product

import torch

from vllm_overlay.harness.finding import Finding
from vllm_overlay.suites.rocm_dense_decode.decode import Layer, Step, launches
from vllm_overlay.suites.rocm_dense_decode.emulation import (
    HEADS,
    architectures,
    as_architecture,
)


def findings(device: str = "cpu") -> Iterator[Finding]:
    layers = {4: "C4 with holes", 128: "C128"}
    for architecture, ratio in product(architectures(), layers):
        step = Step(ratio, rows=3, device=device, heads=HEADS[architecture], topk=128)
        step.fill([100, None, 3], holes=True)
        outputs, counts = [], []
        with as_architecture(architecture, compute_units=1):
            for layer in (Layer(step, ragged=True), Layer(step)):
                with launches() as names:
                    outputs.append(layer.decode(layer.build()))
                counts.append(len(names))
        stock, overlay = (f"{count} Triton launches" for count in counts)
        passed = torch.equal(*outputs) and counts[1] < counts[0]
        card = "" if architecture == "gfx950" else f" on {architecture}"
        yield Finding(f"{layers[ratio]}{card}, bitwise", stock, overlay, passed)
