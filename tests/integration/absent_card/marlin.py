# SPDX-License-Identifier: Apache-2.0
"""Marlin's repacking operators, by the reference that vLLM tests them against."""

from tests.integration.absent_card import compilers


def install():
    from vllm.model_executor.layers.quantization.utils import quant_utils
    from vllm.model_executor.layers.quantization.utils.marlin_utils_test import (
        get_weight_perm,
        marlin_weights,
    )

    def pack(codes, bits):
        return marlin_weights(codes, *codes.shape, bits, get_weight_perm(bits))

    def gptq(packed, depth, width, bits):
        columns = packed.T.contiguous()
        return pack(quant_utils.unpack_cols(columns, bits, width, depth).T, bits)

    def awq(packed, depth, width, bits):
        codes = quant_utils.unpack_cols(packed, bits, depth, width)
        return pack(codes.view(depth, -1, 2, 4).mT.flatten(1), bits)

    for name, operator in (("gptq", gptq), ("awq", awq)):
        compilers.RESULTS[f"_C::{name}_marlin_repack"] = operator
