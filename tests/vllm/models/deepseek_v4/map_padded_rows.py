# SPDX-License-Identifier: Apache-2.0
"""Give each mapper a padded row with a sentinel id: stock|patched."""

import sys

import torch

from vllm_overlay.suites.topk_mapper_bounds import check as mapper

arguments = mapper.valid_rows(4, "cuda")
arguments.is_valid[3], arguments.requests[3] = False, 1 << 20
for function in [getattr(mapper, sys.argv[1])(model) for model in mapper.MODELS]:
    function(*arguments)
torch.cuda.synchronize()
print("Both ran.")
