# SPDX-License-Identifier: Apache-2.0
"""Send whole requests to a server through vLLM's own benchmark client."""

import asyncio
import io
import math
import statistics
import uuid
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from vllm.benchmarks.datasets import SampleRequest
from vllm.benchmarks.serve import TaskType, benchmark
from vllm.utils.system_utils import set_env_var
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.harness.server import Server
from vllm_overlay.suites.serving.workloads import Request

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"


@dataclass(frozen=True)
class Traffic:
    requests: list[Request]
    # What is in the prefix cache beforehand.
    prefix: list[int]
    sampling: dict[str, float]
    # Each user sends a request when the last has ended, or so many come a second.
    users: int | None
    rate: float | None

    def send(self, server: Server) -> dict[str, float]:
        """One round. Its salt keeps it from what earlier rounds left in the cache."""
        body = {"temperature": 0, **self.sampling, "cache_salt": uuid.uuid4().hex}
        # Every arm then draws the same synthetic acceptance. A seed would take random
        # sampling off its usual kernels.
        body |= {} if body["temperature"] else {"seed": 0}
        if self.prefix:
            server.post(_COMPLETIONS, body | {"prompt": self.prefix, "max_tokens": 1})
        before = _cached_tokens(server)
        np.random.seed(0)  # vLLM draws the arrivals from it.
        # vLLM's client would send the prompts to a proxy that the environment names.
        with set_env_var("no_proxy", "*"), redirect_stdout(io.StringIO()):
            result = asyncio.run(self._benchmark(server, body))
        self._check(server, body, result)
        figures = {
            "request_us": 1e6 * statistics.fmean(result["latencies"]),
            "requests_per_second": result["request_throughput"],
        }
        # vLLM gives their percentiles only to a client that has a tokenizer.
        gaps = [gap for each in result["itls"] for gap in each] or [0]
        for name, seconds in (
            ("first_token", result["ttfts"]),
            ("between_tokens", gaps),
        ):
            median, p99 = 1e6 * np.percentile(seconds, [50, 99])
            figures |= {f"{name}_us": median, f"{name}_p99_us": p99}
        if before is not None:
            cached = (_cached_tokens(server) or 0) - before
            figures["cached_share"] = cached / result["total_input_tokens"]
        return {field: float(value) for field, value in figures.items()}

    async def _benchmark(self, server: Server, body: dict[str, Any]) -> dict[str, Any]:
        is_chat = self.requests[0].is_chat
        samples = [
            SampleRequest(
                prompt="" if is_chat else each.prompt,
                prompt_len=0,  # The server says.
                expected_output_len=each.output_tokens,
                chat_messages=each.prompt if is_chat else None,
            )
            for each in self.requests
        ]
        result: dict[str, Any] = await benchmark(
            task_type=TaskType.GENERATION,
            endpoint_type="openai-chat" if is_chat else "openai",
            api_url=server.url(_CHAT if is_chat else _COMPLETIONS),
            base_url=server.url(""),
            model_id="",  # Whichever it serves.
            model_name="",
            tokenizer=None,
            input_requests=samples,
            logprobs=None,
            request_rate=self.rate or math.inf,
            burstiness=1,
            disable_tqdm=True,
            num_warmups=0,
            profile=False,
            selected_percentile_metrics=[],
            selected_percentiles=[],
            ignore_eos=True,
            goodput_config_dict={},
            max_concurrency=self.users,
            lora_modules=None,
            extra_headers=None,
            extra_body=body,
            ready_check_timeout_sec=0,
        )
        return result

    def _check(
        self, server: Server, body: dict[str, Any], result: dict[str, Any]
    ) -> None:
        """vLLM's client leaves failed requests out, which would flatter an arm."""
        answers = zip(
            self.requests, result["output_lens"], result["errors"], strict=True
        )
        for number, (request, tokens, error) in enumerate(answers, 1):
            if error:  # It has only the status. Ask again, for the server's reason.
                path, field = (
                    (_CHAT, "messages") if request.is_chat else (_COMPLETIONS, "prompt")
                )
                again = {field: request.prompt, "max_tokens": request.output_tokens}
                server.post(path, body | again)
                raise server.failure(f"failed request {number} ({error.strip()})")
            if tokens != request.output_tokens:
                raise OverlayError(
                    f"request {number} asked for {request.output_tokens} tokens, and "
                    f"the server wrote {tokens}. Remove options that limit the output."
                )


def _cached_tokens(server: Server) -> float | None:
    """None under --disable-log-stats."""
    for family in text_string_to_metric_families(server.get("/metrics")):
        if family.name == "vllm:prompt_tokens_cached":
            return sum(each.value for each in family.samples)
    return None
