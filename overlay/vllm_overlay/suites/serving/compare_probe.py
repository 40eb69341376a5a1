# SPDX-License-Identifier: Apache-2.0
"""One arm of `compare`: a `vllm.LLM` that is made to decode a given text."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.llm import LLM
from vllm.sampling_params import SamplingParams
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.engine_options import parse
from vllm_overlay.suites.serving.compare import Step

# The tokens of one request, and how many of the likeliest each step reports.
_WINDOW, _LIKELIEST = 256, 128


class Probe:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        given = parse(
            options["words"],
            model=str(model),
            max_model_len=2 * _WINDOW,
            max_logprobs=_LIKELIEST,
            enable_trace_replay=True,
            disable_log_stats=True,
        )
        arguments = EngineArgs.from_cli_args(given)
        self._llm = LLM.from_engine_args(arguments)

    def decode(
        self, text: str, limit: int, batch: int
    ) -> tuple[list[Step], dict[str, dict[str, int]]]:
        """Each prompt is one token: a prefill would bypass the fast paths."""
        tokenizer = self._llm.get_tokenizer()
        tokens = tokenizer.encode(text, add_special_tokens=False)[:limit]
        start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
        windows = [
            start + tokens[n : n + _WINDOW] for n in range(0, len(tokens), _WINDOW)
        ]
        windows = [window for window in windows if len(window) > 1]
        if not windows:
            raise OverlayError("the text is a single token. Give a longer one.")
        steps = []
        for first in range(0, len(windows), batch):
            steps += self._decode(windows[first : first + batch])
        return steps, self._llm.collective_rpc(_fast_paths)[0]

    def _decode(self, windows: list[list[int]]) -> list[Step]:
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
        return [
            (token, {n: each.logprob for n, each in logprobs.items()})
            for window, answer in zip(windows, answers, strict=True)
            for token, logprobs in zip(
                window[1:], answer.outputs[0].logprobs, strict=True
            )
        ]


def _fast_paths(_worker: object) -> dict[str, dict[str, int]]:
    if find_spec("vllm.overlay") is None:
        return {}
    from vllm.overlay.paths import fast_paths

    return {path.name: dict(+path.calls) for path in fast_paths() if +path.calls}
