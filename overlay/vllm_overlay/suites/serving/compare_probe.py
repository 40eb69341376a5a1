# SPDX-License-Identifier: Apache-2.0
"""One arm of `compare`: a `vllm.LLM` that is made to predict a given text."""

import itertools
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.llm import LLM
from vllm.logprobs import Logprob
from vllm.sampling_params import SamplingParams
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.engine_options import parse
from vllm_overlay.suites.serving.comparison import Step

# The tokens of one request. Prefills take these in turn, to meet several graphs.
_DECODED, _PREFILLED = (256,), (100, 400, 1500)
# How many of the likeliest tokens each step reports.
_LIKELIEST = 128
_CONTEXT = 2048
Window = list[int]
# For each of a window's tokens but the first.
Logprobs = list[dict[int, Logprob]]


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        given = parse(
            options["words"],
            model=str(model),
            max_logprobs=_LIKELIEST,
            enable_trace_replay=True,
            disable_log_stats=True,
        )
        arguments = EngineArgs.from_cli_args(given)
        if arguments.max_model_len is None:
            limit = arguments.create_model_config().max_model_len
            arguments.max_model_len = min(limit, _CONTEXT)
        self._llm = LLM.from_engine_args(arguments)

    def decode(self, text: str, limit: int, batch: int) -> list[Step]:
        return _in_batches(self._decode, self._windows(text, limit, _DECODED), batch)

    def prefill(self, text: str, limit: int, batch: int) -> list[Step]:
        return _in_batches(self._prefill, self._windows(text, limit, _PREFILLED), batch)

    def fast_paths(self) -> dict[str, dict[str, int]]:
        paths: dict[str, dict[str, int]] = self._llm.collective_rpc(_fast_paths)[0]
        return paths

    def _windows(self, text: str, limit: int, sizes: tuple[int, ...]) -> list[Window]:
        tokenizer = self._llm.get_tokenizer()
        tokens = iter(tokenizer.encode(text, add_special_tokens=False)[:limit])
        start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        # Less the start, and the one token that a prefill has to generate.
        most = self._llm.llm_engine.model_config.max_model_len - 2
        pieces = (
            list(itertools.islice(tokens, min(n, most))) for n in itertools.cycle(sizes)
        )
        windows = [start + piece for piece in itertools.takewhile(bool, pieces)]
        windows = [window for window in windows if len(window) > 1]
        if not windows:
            raise OverlayError("the text is a single token. Give a longer one.")
        return windows

    def _decode(self, windows: list[Window]) -> list[Logprobs]:
        """Each prompt is one token, and the rest is forced."""
        prompts = [{"prompt_token_ids": window[:1]} for window in windows]
        forced = [
            SamplingParams(
                max_tokens=len(window) - 1,
                trace_decode_token_ids=window[1:],
                logprobs=_LIKELIEST,
                ignore_eos=True,
                detokenize=False,
            )
            for window in windows
        ]
        answers = self._llm.generate(prompts, forced, use_tqdm=False)
        return [answer.outputs[0].logprobs for answer in answers]

    def _prefill(self, windows: list[Window]) -> list[Logprobs]:
        """vLLM reads no prompt from the prefix cache whose logprobs are asked for."""
        prompts = [{"prompt_token_ids": window} for window in windows]
        scored = SamplingParams(
            max_tokens=1, prompt_logprobs=_LIKELIEST, detokenize=False
        )
        answers = self._llm.generate(prompts, scored, use_tqdm=False)
        return [answer.prompt_logprobs[1:] for answer in answers]


def _in_batches(
    predict: Callable[[list[Window]], list[Logprobs]], windows: list[Window], batch: int
) -> list[Step]:
    answers = (predict(windows[n : n + batch]) for n in range(0, len(windows), batch))
    return [
        (token, {n: each.logprob for n, each in logprobs.items()})
        for window, answer in zip(windows, itertools.chain(*answers), strict=True)
        for token, logprobs in zip(window[1:], answer, strict=True)
    ]


def _fast_paths(_worker: object) -> dict[str, dict[str, int]]:
    if find_spec("vllm.overlay") is None:
        return {}
    from vllm.overlay.paths import fast_paths

    return {path.name: dict(+path.calls) for path in fast_paths() if +path.calls}
