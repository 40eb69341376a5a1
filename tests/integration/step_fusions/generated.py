# SPDX-License-Identifier: Apache-2.0
"""Have Inductor write a chain of norms for a GPU, with and without our mark.

python -m tests.integration.step_fusions.generated FILE CARD
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch._dynamo.source import LocalSource
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from vllm_overlay.harness.absent import cards, device


def layer(_tokens, x, residual, weight, matrix):
    """Three kernels: the norms, a matrix, and the activation."""

    def norm(x):
        return x * (x.float().square().mean(1, keepdim=True) + 1e-6).rsqrt() * weight

    return (norm(norm(x) + residual).to(x.dtype) @ (2 * matrix)).relu()


def source(pass_):
    shapes = ShapeEnv()
    symbol = shapes.create_symbol(8, LocalSource("tokens"), DimDynamic.DYNAMIC)
    tokens = shapes.create_symintnode(symbol, hint=8)
    with FakeTensorMode(shape_env=shapes) as mode:
        sizes = (tokens, 2816), (tokens, 2816), (2816,), (2816, 64)
        tensors = (torch.empty(n, dtype=torch.bfloat16, device="cuda") for n in sizes)
        inputs = [tokens, *tensors]
        module = make_fx(layer, select_decomp_table())(*inputs)
    if pass_:
        pass_(module.graph)
    with V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
        graph = GraphLowering(module, inputs, shapes)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            return graph.codegen()[0].value


def main(path, card):
    device.install(cards.CARDS[card])
    from vllm.model_executor.kernels.fusions import codegen

    torch.overrides._pop_mode()  # These tensors are fake, so they may be on the GPU.

    own = cards.CARDS[card]
    sizes = own.processors, own.capability, own.capability // 10, 65536, 2048, 1024, 32
    DeviceProperties.create = lambda _: DeviceProperties("cuda", 0, *sizes)
    torch.utils._triton.triton_hash_with_backend = lambda: ""
    found = {"marked": source(codegen.mark), "afterwards": source(None)}
    Path(path).write_text(json.dumps(found))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
