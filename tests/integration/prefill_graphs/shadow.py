# SPDX-License-Identifier: Apache-2.0
"""Run each step that gets a prefill graph three times, from the same cache.

Once from the graph, once eagerly and unpadded as stock does, and once more from the
graph with other tokens in the padding. Padded kernels may round differently, so the
engine's tokens could not be compared.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch

from vllm.overlay.paths.prefill_graphs import PATH

_ADMISSION = ("finish_requests", "free_states", "add_requests", "update_requests")


class Shadow:
    def __init__(self, runner):
        self.runner, self.seen = runner, Counter()
        # For each request of a step, and for each cache of a layer.
        self.output_errors, self.cache_errors = [], []
        layers = runner.compilation_config.static_forward_context
        self.caches = [
            (number, cache)
            for number, groups in enumerate(runner.attn_groups)
            for group in groups
            for name in group.layer_names
            for cache in _tensors(layers[name].kv_cache)
        ]
        storages = (cache.untyped_storage() for _, cache in self.caches)
        self.memory = [
            torch.empty(0, dtype=torch.uint8, device=runner.device).set_(each)
            for each in {each.data_ptr(): each for each in storages}.values()
        ]

    def installed(self):
        self._execute = self.runner.execute_model
        return mock.patch.object(self.runner, "execute_model", self.execute)

    def execute(self, step, *others, **options):
        runner, served, before = self.runner, _served(), []

        def note(_):
            if _served() > served:
                before.extend(each.clone() for each in self.memory)

        with self._before_the_model(note):
            result = self._execute(step, *others, **options)
        if not before:
            return result
        batch = runner.execute_model_state.input_batch
        blocks = self._blocks(batch, step)
        ours = self._outcome(blocks)
        self.seen["stray write"] += self._wrote_elsewhere(before, blocks)

        def restore(padded):
            for now, then in zip(self.memory, before, strict=True):
                now.copy_(then)
            padded.input_ids[padded.num_tokens :] = self.seen["step"] % 16 + 1
            state = runner.model_state
            if runner.uses_inputs_embeds:
                embeds = state.dummy_inputs_embeds(padded.num_tokens_after_padding)
                embeds[padded.num_tokens :] = torch.nan

        with self._again(), self._before_the_model(restore):
            with mock.patch.object(runner.cudagraph_manager, "_graphs_captured", False):
                self._execute(step, *others, **options)
            stock = self._outcome(blocks)
            self._execute(step, *others, **options)
        again = self._outcome(blocks)
        self.seen["padding mattered"] += not all(
            torch.equal(*map(_bytes, pair))
            for pair in zip(ours[0] + ours[1], again[0] + again[1], strict=True)
        )
        self.seen["not finite"] += not all(each.isfinite().all() for each in ours[0])
        self.output_errors += map(_error, ours[0], stock[0])
        self.cache_errors += map(_error, ours[1], stock[1])
        self._count(batch, step)
        return result

    def _count(self, batch, step):
        prefills = batch.is_prefilling_np
        self.seen["step"] += 1
        self.seen["padded"] += batch.num_tokens < batch.num_tokens_after_padding
        self.seen["mixed"] += bool(prefills.any() and not prefills.all())
        self.seen["several prefills"] += bool(prefills.sum() > 1)
        self.seen["continued"] += bool(batch.num_computed_tokens_np[prefills].any())
        self.seen["with drafts"] += bool(batch.num_draft_tokens)
        self.seen["checkpoint"] += bool(step.mamba_prefill_checkpoints)

    def _blocks(self, batch, step):
        """By group, those of the batch's requests."""
        tables = self.runner.block_tables
        found = []
        # Unlike the requests' own tables, these lack what a sliding window has freed.
        for group, table in enumerate(tables.input_block_tables):
            counts = tables.num_blocks.np[group, batch.idx_mapping_np]
            own = {
                block
                for row, count in enumerate(counts)
                for block in table[row, :count].tolist()
            }
            checkpoints = (step.mamba_prefill_checkpoints or {}).get(group, {})
            found.append((own | {block for _, block in checkpoints.values()}) - {0})
        return found

    def _outcome(self, blocks):
        state = self.runner.execute_model_state
        batch = state.input_batch
        outputs = torch.cat([state.hidden_states, *(state.aux_hidden_states or ())], 1)
        lengths = batch.num_scheduled_tokens.tolist()
        caches = [
            cache[block].clone()
            for group, cache in self.caches
            if cache.is_floating_point()
            for block in sorted(blocks[group])
        ]
        return list(outputs[: batch.num_tokens].split(lengths)), caches

    def _wrote_elsewhere(self, before, blocks):
        """It puts the batch's own blocks back as they were, and compares the rest."""
        for now, then in zip(self.memory, before, strict=True):
            for group, cache in self.caches:
                if cache.untyped_storage().data_ptr() == now.data_ptr():
                    place = cache.storage_offset(), cache.shape, cache.stride()
                    old = cache.new_empty(0).set_(then.untyped_storage(), *place)
                    for block in blocks[group]:
                        cache[block] = old[block]
        return not all(map(torch.equal, self.memory, before))

    @contextmanager
    def _before_the_model(self, call):
        state = self.runner.model_state
        prepare = state.prepare_inputs

        def prepare_and_call(batch, *others):
            call(batch)
            return prepare(batch, *others)

        with mock.patch.object(state, "prepare_inputs", prepare_and_call):
            yield

    @contextmanager
    def _again(self):
        with ExitStack() as stack:
            for name in _ADMISSION:
                stack.enter_context(mock.patch.object(self.runner, name))
            handler = self.runner.draft_tokens_handler
            stack.enter_context(mock.patch.object(handler, "begin_step"))
            stack.enter_context(mock.patch.dict(PATH.calls))
            yield


def _served():
    return PATH.calls["whole"] + PATH.calls["pieces"]


def _tensors(cache):
    return [
        each for each in ([cache] if torch.is_tensor(cache) else cache) if len(each)
    ]


def _bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def _error(ours, stock):
    """Relative. A block's unwritten part may hold anything, but the same in both."""
    ours, stock = ours.double(), stock.double()
    same = (ours == stock) | (ours.isnan() & stock.isnan())
    error = (ours - stock)[~same].norm() / stock.nan_to_num(0, 0, 0).norm().clamp(1e-30)
    return error.nan_to_num(1).clamp(max=1).item()
