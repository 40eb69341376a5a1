# SPDX-License-Identifier: Apache-2.0
"""Continue pieces of Python's reference manual, and count the accepted drafts.

python -m tests.integration.acceptance RESULT.json MODEL SETUP_JSON
"""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

from tests.integration.step_graphs.engine import start

TOKENS = 64


def main(result, model, setup):
    llm = start(model, setup)
    from vllm import SamplingParams

    ids = llm.get_tokenizer().encode(" ".join(" ".join(topics.values()).split()))
    starts = range(0, setup["steps"] * TOKENS, TOKENS)
    prompts = [{"prompt_token_ids": ids[first : first + TOKENS]} for first in starts]
    greedy = SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True)
    outputs = llm.generate(prompts, greedy, use_tqdm=False)
    counts = {each.name: getattr(each, "value", None) for each in llm.get_metrics()}
    found = {
        "tokens": [each.outputs[0].token_ids for each in outputs],
        "drafted": counts["vllm:spec_decode_num_draft_tokens"],
        "accepted": counts["vllm:spec_decode_num_accepted_tokens"],
    }
    if find_spec("vllm.overlay"):
        from vllm.overlay.paths import fast_paths

        found["calls"] = {each.name: each.calls for each in fast_paths()}
    Path(result).write_text(json.dumps(found))
    sys.stdout.flush()
    os._exit(0)  # On the absent card, vLLM's shutdown would ask the driver.


if __name__ == "__main__":
    main(*sys.argv[1:3], json.loads(sys.argv[3]))
