# SPDX-License-Identifier: Apache-2.0
"""Do to a running engine what a trainer does, with its step graphs off and on.

python -m tests.integration.step_graphs.trainer RESULT.json MODEL SETUP_JSON
"""

import functools
import json
import os
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tests.integration.step_graphs import engine

RANK = int(os.environ.get("RANK", 0))
TOKENS, FIRST_BANNED = 6, 160
# Batches of requests without a seed. vLLM gives the first five to FlashInfer.
DRAWS = {
    "top-p": [{"top_p": 0.95}],
    "top-k": [{"top_k": 40}],
    "all filters": [{"top_k": 40, "top_p": 0.9, "min_p": 0.01, "temperature": 1.4}],
    "penalties": [
        {"top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "min_tokens": 3}
    ],
    "beside an unfiltered one": [{"top_p": 0.9}, {"temperature": 0.8}],
    "beside a greedy one": [{"top_p": 0.9}, {"temperature": 0}],
    "beside a seeded one": [{"top_p": 0.9}, {"seed": 3}],
    "min-p": [{"min_p": 0.01}],
    "a bias": [{"logit_bias": {9: 3.0}, "repetition_penalty": 1.5}, {"temperature": 0}],
}
# Only the first has both filters, and a small top-k in every request.
FEW = {"top_k": 12, "top_p": 0.95, "presence_penalty": 1.5}
SHORTLISTS = [FEW, FEW | {"top_k": 3}], [FEW, {"top_p": 0.9}], [{"top_k": 12}]


class Trainer:
    def __init__(self, llm):
        from vllm.overlay.paths.step_graphs import PATH

        self.llm, self.path, self.ran = llm, PATH, 0
        self.runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner

    def generate(self, batch, graphs=True, numpy_seed=0, history=0):
        from vllm import SamplingParams

        def ask(batch, tokens):
            options = {"max_tokens": tokens, "ignore_eos": True, "detokenize": False}
            settings = [SamplingParams(**each, **options) for each in batch]
            prompts = [{"prompt_token_ids": [5, 6, 7]}] * len(batch)
            answers = self.llm.generate(prompts, settings, use_tqdm=False)
            return [list(each.outputs[0].token_ids) for each in answers]

        torch.manual_seed(0)
        np.random.seed(numpy_seed)
        self.path.calls.clear()
        self.ran = 0
        own = self.runner.step_graphs if graphs else None
        with mock.patch.object(self.runner, "step_graphs", own):
            if history:
                ask(batch, history)
            tokens = ask(batch, TOKENS)
        return {"tokens": tokens, "ran": self.ran, "calls": dict(self.path.calls)}

    def off_and_on(self, batch):
        return [self.generate(batch, graphs) for graphs in (False, True)]

    def ban(self, logits):
        self.ran += 1
        logits[..., FIRST_BANNED:] = -torch.inf
        return logits

    def wrap(self, owner, name, after=None):
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*arguments, **options):
            result = original(*arguments, **options)
            if after:
                return after(result)
            self.ran += 1
            return result

        return mock.patch.object(owner, name, wrapper)

    def changes(self):
        """By name, a function that returns a context in which it is made."""
        from vllm.v1.worker.gpu import model_runner

        runner, wrap, ban = self.runner, self.wrap, self.ban
        model, sampler = runner.model, runner.sampler
        processor, head = model.logits_processor, model.lm_head

        def first_token(result):
            self.ran += 1
            result[0].sampled_token_ids.fill_(9)
            return result

        return {
            "compute_logits": lambda: wrap(model, "compute_logits", ban),
            "its class": lambda: wrap(type(model), "compute_logits", ban),
            "a hook": lambda: processor.register_forward_hook(lambda *a: ban(a[2])),
            "the head's scale": lambda: mock.patch.object(processor, "scale", -1.0),
            "the head's weights": lambda: replaced(head.weight, head.weight.roll(1, 0)),
            "the sampler": lambda: wrap(sampler, "apply_sampling_params", ban),
            "the sampler's class": lambda: wrap(type(sampler), "sample"),
            "a processor": lambda: wrap(sampler.penalties_state, "apply", ban),
            "the runner's sample": lambda: wrap(runner, "sample", first_token),
            "a function": lambda: wrap(model_runner, "post_update"),
            "prepare_inputs": lambda: wrap(runner, "prepare_inputs"),
            "the model's state": lambda: wrap(runner.model_state, "prepare_attn"),
        }

    @contextmanager
    def captured_again(self, change):
        from vllm.v1.worker.gpu.step_graphs import capture_step_graphs

        for _ in range(2):  # The runner lets go of finished requests.
            self.llm.llm_engine.step()
        self.runner.step_graphs, first = None, self.runner.step_graphs
        for request in list(self.runner.req_states.req_id_to_index):
            self.runner._remove_request(request)
        with change:
            with torch.inference_mode():
                self.runner.step_graphs = capture_step_graphs(self.runner)
            yield
        self.runner.step_graphs = first


@contextmanager
def replaced(parameter, values):
    before, parameter.data = parameter.data, values
    yield
    parameter.data = before


def on_last_rank(change):
    is_last = int(os.environ.get("WORLD_SIZE", 1)) - 1 == RANK
    return change if is_last else nullcontext()


def main(result, model, setup):
    trainer = Trainer(engine.start(model, setup))
    from flashinfer import sampling

    from vllm.v1.worker.gpu.step_graphs import capture, shortlist

    sampler, top_p = trainer.runner.sampler, DRAWS["top-p"]
    found = {
        "draws": {name: trainer.off_and_on(batch) for name, batch in DRAWS.items()},
        "own numpy": trainer.generate(top_p, numpy_seed=1 + RANK),
        "histories": [trainer.generate(top_p, history=n) for n in (2, 4)],
        "changes": {},
    }
    # Small enough for this vocabulary.
    with mock.patch.multiple(shortlist, SEGMENT=2, KEPT=32):
        found["shortlists"] = [trainer.off_and_on(batch) for batch in SHORTLISTS]
        name = "top_k_top_p_sampling_from_logits"
        draw = getattr(sampling, name)
        with mock.patch.object(
            sampling, name, lambda x, *others, **o: draw(trainer.ban(x), *others, **o)
        ):
            found["wrapped draw"] = trainer.off_and_on(SHORTLISTS[0])
    seeded = [{"temperature": 0.9, "seed": 1}]
    found["unchanged"] = trainer.generate(seeded)
    for name, change in trainer.changes().items():
        with change():
            found["changes"][name] = trainer.off_and_on(seeded)
    found["undone"] = trainer.generate(seeded)
    with on_last_rank(trainer.wrap(sampler, "sample")):
        found["one rank's wrapper"] = trainer.generate(top_p)
    with trainer.captured_again(on_last_rank(trainer.wrap(sampler, "sample"))):
        found["wrapped at the start"] = trainer.generate(top_p)
    failure = mock.patch.object(
        capture.verify, "uploads", side_effect=RuntimeError("injected")
    )
    with trainer.captured_again(on_last_rank(failure)):
        found["failed capture"] = trainer.generate(top_p)
    Path(result).write_text(json.dumps(found))
    sys.stdout.flush()
    os._exit(0)  # On the absent card, vLLM's shutdown would ask the driver.


if __name__ == "__main__":
    main(*sys.argv[1:3], json.loads(sys.argv[3]))
