# SPDX-License-Identifier: Apache-2.0
"""What the tests of both sets of kernels do to a cache."""

import torch


def poison_unused_slots(trial):
    """What lies past a request's end or before its window may be any bits."""
    size, window = trial.cache.shape[2], trial.layer.sliding_window[0] + 1
    is_used = torch.zeros(len(trial.cache), size, dtype=torch.bool)
    batch = trial.batch
    olds = (batch.seq_lens - batch.query_start_loc.diff()).tolist()
    for pages, old in zip(batch.block_table.cpu(), olds, strict=True):
        keys = torch.arange(max(old + 1 - window, 0) if window else 0, old)
        is_used[pages[keys // size], keys % size] = True
    trial.cache.transpose(1, 2)[~is_used] = (
        255 if trial.cache.itemsize == 1 else torch.nan
    )
