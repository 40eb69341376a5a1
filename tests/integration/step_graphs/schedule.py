# SPDX-License-Identifier: Apache-2.0
"""A seeded random schedule of requests, played through a `vllm.LLM` step by step."""

import itertools
import random
import time
from collections import Counter

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.core.sched.interface import PauseState

TOPICS = ("the sea", "a slow train", "prime numbers", "bread", "a lighthouse", "bees")
COMMON = (
    {"temperature": 0},
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7},
    # Random weights seldom repeat a token, so only a reward for it shows.
    {"top_k": 20, "presence_penalty": 1.5, "repetition_penalty": 0.3},
    {"temperature": 1, "top_p": 0.8},
    {"temperature": 0.9, "top_k": 50, "top_p": 0.9},
    {"temperature": 1.3, "top_k": 20},
)
RARE = (
    {"temperature": 0, "logprobs": 2},
    {"temperature": 0.8, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"temperature": 0, "min_tokens": 6},
)
# vLLM refuses these under speculation.
WITHOUT_DRAFTS = ({"temperature": 1, "min_p": 0.1}, {"logit_bias": {5: 4.0}})
_runs = itertools.count()


class Schedule:
    def __init__(self, llm, steps, longest_prompt, weights=None):
        """`weights` are the model's own checkpoint and another, to reload in turn."""
        self.llm, self.engine, self.steps = llm, llm.llm_engine, steps
        self.config = llm.llm_engine.vllm_config
        self.longest_prompt, self.weights = longest_prompt, weights
        self.has_text = not self.config.model_config.skip_tokenizer_init
        self.vocabulary = self.config.model_config.get_vocab_size()
        self.scheduler = self.engine.engine_core.engine_core.scheduler

    def play(self, until_unlike=None):
        """Returns each request's outcome, and how often each kind of event came.

        Given another run's outcomes, it ends soon after the first token that differs.
        """
        # Data-parallel engines get other requests, and one often has none.
        replica = self.config.parallel_config.data_parallel_rank
        self.random, self.run = random.Random(replica), next(_runs)
        self.outcomes, self.seen, self.live = {}, Counter(), []
        assert self.engine.reset_prefix_cache()
        rare, has_preempted = {self.steps // 5: self.abort}, False
        if self.weights:
            rare |= {self.steps // 2: self.reload, self.steps * 3 // 4: self.sleep}
        for step in range(self.steps):
            # The load rises and falls, so that the batch takes every size.
            most = 1 + step // 8 % (self.config.scheduler_config.max_num_seqs + 1)
            most *= not (replica and step // 20 % 2)
            if len(self.live) < most and self.random.random() < 0.4:
                self.arrive()
            if self.random.random() < 0.03:
                self.abort()
            if step >= self.steps // 3 and self.scheduler.running and not has_preempted:
                has_preempted = True
                self.preempt()
            rare.get(step, lambda: None)()
            self.step()
            if until_unlike and self.differs_from(until_unlike):
                while self.live:
                    self.abort()
                break
        while self.engine.has_unfinished_requests():
            self.step()
        self.step()  # The one that was scheduled ahead.
        if self.weights:
            self.load(self.weights[0])
        return self.outcomes, self.seen

    def differs_from(self, outcomes):
        return any(
            own["tokens"]
            != outcomes.get(number, {}).get("tokens", [])[: len(own["tokens"])]
            for number, own in self.outcomes.items()
        )

    def step(self):
        for output in self.engine.step():
            (answer,) = output.outputs
            outcome = self.outcomes[output.request_id.partition("/")[2]]
            outcome["tokens"] += answer.token_ids
            outcome["text"] += answer.text
            for row in answer.logprobs or ():
                outcome["logprobs"] += sorted(each.logprob for each in row.values())
            if output.finished:
                self.live.remove(output.request_id)
                outcome["end"] = [answer.finish_reason, answer.stop_reason]
                self.seen[_ending(answer)] += 1
            self.seen["prefix hit"] += bool(output.num_cached_tokens)
            self.seen["accepted draft"] += len(answer.token_ids) > 1
        requests = self.scheduler.requests.values()
        self.seen["preempted"] += any(each.num_preemptions for each in requests)

    def arrive(self):
        number = str(len(self.outcomes))
        self.outcomes[number] = {"tokens": [], "text": "", "logprobs": []}
        self.live.append(f"{self.run}/{number}")
        prompt = {"prompt_token_ids": self.prompt()}
        self.engine.add_request(self.live[-1], prompt, self.sampling(int(number)))
        # A grammar compiles in a thread, and its request would join at any step.
        for request in self.scheduler.requests.values():
            structure = request.structured_output_request
            while structure and structure.grammar is None:
                time.sleep(0.01)

    def prompt(self):
        """Prompts share their starts, and many end just short of a block's end."""
        if self.has_text and self.random.random() < 0.5:
            text = f"Say something short about {self.random.choice(TOPICS)}."
            return self.llm.get_tokenizer().apply_chat_template(
                [{"role": "user", "content": text}],
                add_generation_prompt=True,
                return_dict=False,
            )
        block = self.config.cache_config.block_size
        ends = [n for n in (32, 100, 128, 256, 272, block, block + 16) if n > 8]
        length = self.random.choice([n for n in ends if n <= self.longest_prompt])
        source = random.Random(self.random.randrange(2))
        vocabulary = range(min(256, self.vocabulary))
        return source.choices(vocabulary, k=length - self.random.randrange(8))

    def sampling(self, number):
        others = RARE
        if self.config.speculative_config is None:
            others += WITHOUT_DRAFTS
        if self.has_text:
            words = StructuredOutputsParams(regex="[a-z]{2,9}( [a-z]{2,9}){3}")
            others += ({"structured_outputs": words},)
        # Logprobs or a grammar put a whole batch on the stock sampler, so they are few.
        turn, place = divmod(number, 5)
        choices, index = (others, turn) if place == 2 else (COMMON, 3 * number)
        options = dict(choices[index % len(choices)])
        if self.has_text and number % 3 == 0:
            options["stop"] = [" the ", *"()[]{}<>0123456789"]
        if number % 4 == 1:
            options["stop_token_ids"] = list(range(0, self.vocabulary, 5))[:100]
        return SamplingParams(
            seed=number,
            max_tokens=self.random.randint(8, max(24, self.steps // 10)),
            output_kind=RequestOutputKind.DELTA,
            **options,
        )

    def abort(self):
        if self.live:
            request = self.live.pop(self.random.randrange(len(self.live)))
            self.engine.abort_request([request])
            self.seen["aborted"] += 1

    def preempt(self):
        # With a connector, vLLM frees no block while a step is in flight.
        if self.config.kv_transfer_config and self.live:
            self.scheduler.set_pause_state(PauseState.PAUSED_ALL)
            self.step()
            self.step()
            self.scheduler.set_pause_state(PauseState.UNPAUSED)
        assert self.engine.reset_prefix_cache(reset_running_requests=True)

    def reload(self):
        """As an RL trainer does: the requests wait, and resume on other weights."""
        self.llm.sleep(level=2, mode="keep")
        self.llm.wake_up(tags=["weights"])
        self.load(self.weights[1])
        self.llm.wake_up(tags=["kv_cache"])
        self.seen["reloaded"] += 1

    def sleep(self):
        self.llm.sleep(level=1, mode="keep")
        self.llm.wake_up()
        self.seen["slept"] += 1

    def load(self, weights):
        self.llm.collective_rpc("reload_weights", kwargs={"weights_path": weights})


def _ending(answer):
    if answer.finish_reason != "stop":
        return answer.finish_reason
    kinds = {str: "stop string", int: "stop token", type(None): "EOS"}
    return kinds[type(answer.stop_reason)]
