# SPDX-License-Identifier: Apache-2.0
"""Call attention's output projection of each case, and write what happened to a file.

python -m tests.integration.linear_gemv.measure FILE CASE...
"""

import json
import os
import sys
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from tests.integration.linear_gemv import cases
from tests.integration.moe_block import checkpoint, loading

FEW, MANY = (1, 3, 8, 13, 40), 65
# With no card, stock's kernels only note what they were given.
stock_calls = []


def measure(case):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.kernels.gemv.dense import hooks
    from vllm.model_executor.kernels.gemv.linear import linear_kernel
    from vllm.overlay.paths.linear_gemv import PATH

    model, config, tensors = loading.load_with_model(case, keep="o_proj")
    module = model.model.layers[0].self_attn.o_proj
    kernel, dtype = linear_kernel(module), config.model_config.dtype
    weight, bias = checkpoint.weights(tensors, ".o_proj.")
    x = torch.randn(MANY, weight.shape[1], generator=torch.Generator().manual_seed(0))
    x = (x * torch.logspace(-1, 1, MANY)[:, None]).to("cuda", dtype)
    with torch.inference_mode(), set_current_vllm_config(config):
        expected = (
            _as_the_kernel_sees(module, kernel, x).float().cpu() @ weight.T + bias
        )
        PATH.decisions.clear()
        result = _install(module, dtype, x[:8], bias)
        # Stock's own way through Humming cannot be traced without the card.
        runs = (module, _traced(module, x)) if result else (module,)
        before = PATH.calls["gemv"]
        result["errors"] = [
            _error(run(x[:m]), expected[:m]) for run in runs for m in FEW
        ]
        many = [_outcome(run, x) for run in runs]
        result["calls"] = PATH.calls["gemv"] - before
        hooks.kernels.clear()
        module.use_gemv = kernel.use_gemv = False
        result["many are stock's"] = many == [_outcome(module, x)] * len(runs)
    return result | {
        "kernel": type(kernel).__name__,
        "log": " ".join(map(str, PATH.decisions)),
    }


def _install(module, dtype, x, bias):
    """As a first start would, if one candidate won at every size."""
    from vllm.model_executor.kernels.gemv.dense import kinds
    from vllm.model_executor.kernels.gemv.dense.tuning import Linears
    from vllm.model_executor.kernels.gemv.linear import linear_weights
    from vllm.model_executor.kernels.gemv.linear_kernel import SIZES
    from vllm.overlay.device import current_device
    from vllm.overlay.reasons import predicate

    result, wins = {}, {m: [2] for m in range(65)}
    for kind, (layer,) in kinds.find_kinds(module, dtype).items():
        linears = Linears(kind, [layer], current_device())
        del linears.candidates[1:]
        (ours,) = linears.candidates
        result["format"] = kind.stored.layout.format
        result["trial"] = _error(layer.gemv(ours, x), layer.exact(x).cpu())
        if loading.HAS_CARD:
            result["inaccuracy"] = predicate(linears.checks)()
        if kinds.has_reordered_bias(layer):
            result["checks of the bias"] = [
                _check_if_stock_adds(each, linears) for each in (bias, bias.roll(2))
            ]
        for most in SIZES:
            own = Linears(replace(kind, most_tokens=most), [layer], current_device())
            if most > 8:  # The last has several tiles a block.
                own.candidates.reverse()
            own.attach(own.kind, wins)
    if not result:  # Another layer may have the shape that this one is padded to.
        kind = kinds.Kind(linear_weights(module, dtype, False).stored, dtype)
        Linears(kind, [], current_device()).attach(kind, wins)
    return result


def _check_if_stock_adds(added, linears):
    from vllm.overlay.reasons import predicate

    def stock(layer, x, bias=None):
        return layer.exact(x) + (0 if bias is None else added.to(x))

    with mock.patch.object(type(linears.layers[0]), "stock", stock):
        return predicate(linears.checks)()


def _error(output, expected):
    return ((output.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def _as_the_kernel_sees(module, kernel, x):
    if not hasattr(kernel, "quant_fp8"):
        return x
    tokens, scales = kernel.quant_fp8(x, getattr(module, "input_scale", None))
    return tokens.float() * scales


def _traced(module, x):
    """The one graph that Dynamo makes of it, for any number of tokens."""
    graphs = []

    def keep(graph, inputs):
        graphs.append((graph, inputs))
        return graph

    x = x.clone()
    torch._dynamo.mark_dynamic(x, 0)
    with torch._dynamo.config.patch(disable=False), _without_the_absent_card():
        torch.compiler.reset()
        torch.compile(module, backend=keep, fullgraph=True)(x)
    ((graph, inputs),) = graphs

    def run(tokens):
        given = [tokens if each is x else each for each in inputs]
        return graph(*(len(tokens) if type(n) is torch.SymInt else n for n in given))[0]

    return run


@contextmanager
def _without_the_absent_card():
    """Dynamo would ask its driver."""
    with ExitStack() as stack:
        if not loading.HAS_CARD:
            stack.enter_context(mock.patch("torch.cuda.is_available", lambda: False))
            real = torch._C.TensorBase.is_cuda
            stack.enter_context(mock.patch.object(torch.Tensor, "is_cuda", real))
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def _outcome(run, x):
    stock_calls.clear()
    output = run(x)
    assert loading.HAS_CARD or len(stock_calls) == 1
    return output.tolist(), stock_calls.copy()


def _plain(value):
    return (
        (value.shape, value.stride(), value.float().tolist())
        if torch.is_tensor(value)
        else value
    )


def _note_stocks_calls():
    from humming.ops import gemm

    from tests.integration.absent_card import compilers

    def noted(name):
        result = compilers.RESULTS.get(name, lambda *_: None)
        return lambda *given: (
            stock_calls.append([*map(_plain, given)]) or result(*given)
        )

    def launch(**given):
        stock_calls.append({name: _plain(each) for name, each in given.items()})
        rows = json.loads(given["configs"][0])
        return given["inputs"].new_zeros(
            len(given["inputs"]), rows["shape_n"] - rows["pad_shape_n"]
        )

    for name in ("_C::cutlass_scaled_mm", "_C::marlin_gemm"):
        compilers.RESULTS[name] = noted(name)
    gemm._prepare_kernels_op, gemm.launch_kernel = lambda _, *configs: configs, launch


def main(path, *names):
    # Dynamo lists torch's functions once, and the absent card replaces some.
    torch.compile(lambda x: torch.neg(x), backend="eager")(torch.ones(1))
    loading.prepare_card()
    if not loading.HAS_CARD:
        _note_stocks_calls()
    results = {}
    for name in names:
        try:
            results[name] = measure(cases.CASES.get(name, cases.PADDED))
        except Exception:
            results[name] = {"failure": traceback.format_exc()}
        Path(path).write_text(json.dumps(results))
    if not loading.HAS_CARD:
        os._exit(0)  # vLLM's shutdown asks the driver.


if __name__ == "__main__":
    main(*sys.argv[1:])
