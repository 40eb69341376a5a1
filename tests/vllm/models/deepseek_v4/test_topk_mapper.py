# SPDX-License-Identifier: Apache-2.0
"""The top-k mappers read only their block table, and leave valid rows as they were."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from vllm.models.deepseek_v4.common.ops import cache_utils
from vllm_overlay.suites.topk_mapper_bounds import check as mapper

both_models = pytest.mark.parametrize("model", mapper.MODELS)


@both_models
@pytest.mark.parametrize("width", [128, 512, 1152])
def test_valid_rows_are_as_in_stock(device, model, width):
    arguments = mapper.valid_rows(3, device, width, blocks=20)
    arguments.indices[1, ::3] = -1
    arguments.indices[2, 0] = 20 * 64 - 1
    expected = mapper.stock(model)(*arguments)
    assert all(map(torch.equal, mapper.patched(model)(*arguments), expected))


def with_strays(device):
    """The table is a view, so that stock's stray reads are safe, and show."""
    whole = mapper.valid_rows(6, device, width=64, blocks=8)
    arguments = whole._replace(table=whole.table[1:4, :7])
    arguments.indices.clamp_(max=7 * 64 - 1)
    arguments.requests.copy_(torch.tensor([0, 1, 3, -1, 3, 2]))
    arguments.is_valid.copy_(torch.tensor([1, 0, 0, 1, 1, 1]))
    arguments.indices[5, 9] = 7 * 64
    return arguments


@both_models
def test_padding_and_what_is_outside_the_table_map_to_nothing(device, model):
    arguments = with_strays(device)
    expected, _ = mapper.stock(model)(*arguments)
    assert (expected >= 0).all()
    expected[1:5] = expected[5, 9] = -1
    slots, lengths = mapper.patched(model)(*arguments)
    assert torch.equal(slots, expected)
    assert lengths.tolist() == [64, 0, 0, 0, 0, 63]


@both_models
def test_no_load_leaves_the_table_or_takes_a_padded_id(device, model):
    if device != "cpu":
        pytest.skip("watches the interpreter's loads")
    from triton.runtime.interpreter import interpreter_builder as builder

    arguments = with_strays(device)
    inputs = (arguments.indices, arguments.table, arguments.is_valid)
    allowed = {each.data_ptr() for tensor in inputs for each in _elements(tensor)}
    allowed |= {arguments.requests[row].data_ptr() for row in (0, 3, 4, 5)}

    def strays(function):
        load = builder.create_masked_load
        with mock.patch.object(builder, "create_masked_load", wraps=load) as spy:
            function(*arguments)
        loads = (call.args[:2] for call in spy.call_args_list)
        reads = (pointers.data[mask.data != 0] for pointers, mask in loads)
        return {int(address) for read in reads for address in read} - allowed

    assert len(strays(mapper.stock(model))) > 10
    assert strays(mapper.patched(model)) == set()


def _elements(tensor):
    return [tensor] if tensor.ndim == 0 else [x for r in tensor for x in _elements(r)]


@pytest.mark.gpu
def test_requests_compile_nothing_after_the_warm_up(monkeypatch):
    compiled = []
    hook = lambda **details: compiled.append(details["fn"].name)  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    kernel = cache_utils._COMPUTE_GLOBAL_TOPK_INDICES_AND_LENS_KERNEL
    # No other test has this width, so its kernel is not yet in memory.
    model = SimpleNamespace(index_topk=256, compress_ratios=[4])
    config = SimpleNamespace(
        model_config=SimpleNamespace(hf_config=model, max_model_len=256 * 128),
        cache_config=SimpleNamespace(block_size=256),
    )
    for key in kernel.get_warmup_keys(config):
        kernel.compile(key)
    assert len(compiled) == 1
    for rows in (1, 3, 16):
        mapper.patched("deepseek_v4")(*mapper.valid_rows(rows, "cuda", width=256))
    assert len(compiled) == 1
