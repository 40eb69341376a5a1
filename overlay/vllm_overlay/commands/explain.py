# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay explain`: which patches run for a model, a card and vLLM's options."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_overlay.commands.explain_probe import Answer
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import PatchStatus, current_merge
from vllm_overlay.core.output import announce
from vllm_overlay.harness import engine, gains, model_files
from vllm_overlay.harness.absent.cards import CARDS, Card, find_card, local_card
from vllm_overlay.harness.outlook import Outlook
from vllm_overlay.suites.popular import models as popular

_SHAPE = ("experts", "intermediate", "hidden", "top_k")


class Engine(engine.Engine):
    probe = f"{__package__}.explain_probe:Probe"


def explain(
    model: str,
    gpu: str | None = None,
    tensor_parallel_size: int | None = None,
    as_json: bool = False,
    options: Sequence[str] = (),
) -> None:
    card = (local_card() or CARDS["H200"]) if gpu is None else find_card(gpu)
    found = explanation(model, card, tensor_parallel_size, options)
    print(json.dumps(found, indent=2) if as_json else "\n".join(describe(found)))


def explanation(
    model: str, card: Card, ranks: int | None = None, options: Sequence[str] = ()
) -> dict[str, Any]:
    merge = current_merge()
    words = [*([f"--tensor-parallel-size={ranks}"] if ranks else []), *options]
    answer = _ask(model, card, words, merge.names("applied") + merge.names("upstream"))
    if ranks not in (None, answer.ranks):
        raise OverlayError(
            f"-tp is {ranks}, but vLLM's options make it {answer.ranks}. Give it once."
        )
    first_format, _, shape = next(iter(answer.layers), (None, None, ()))

    def gain(of: str, like: dict[str, str]) -> dict[str, Any] | None:
        found = gains.nearest(of, like, shape, card.name)
        fields = ("text", "model", "gpu", "vllm")
        return {name: getattr(found, name) for name in fields} if found else None

    outlooks = {each.name: _outlook(each, answer) for each in merge.patches}
    # Whole servers have been measured only with such experts on our kernels.
    has_served = first_format in ("fp8-block", "int4", "mxfp4")
    has_served &= outlooks["moe-dispatch"].active
    like = {"vllm": merge.vllm_version, "format": first_format or ""}
    return {
        "model": model,
        "gpu": card.name,
        "tensor_parallel_size": answer.ranks,
        "vllm": merge.vllm_version,
        "moe": [
            {
                "format": kind[0],
                "backend": kind[1],
                "shape": dict(zip(_SHAPE, kind[2], strict=True)),
                "layers": count,
            }
            for kind, count in answer.layers.items()
        ],
        "patches": [
            {
                "name": name,
                "active": each.active,
                "reason": "\n".join(each.lines),
                "changes": each.changes,
                "gain": gain(name, each.like) if each.active else None,
            }
            for name, each in outlooks.items()
        ],
        "served_gain": (gain(gains.SERVED, like) if has_served else None),
    }


def _ask(model: str, card: Card, words: list[str], patches: list[str]) -> Answer:
    variables = {
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_TARGET_DEVICE": "rocm" if card.amd_architecture else "cuda",
        "TRITON_INTERPRET": "0",
    }
    with tempfile.TemporaryDirectory() as directory:
        work = Path(directory)
        staged = _stage(model, work / "model")
        announce(f"Building {model} for {card.name}, without weights")
        with Engine(staged, work / "explain.log", variables) as running:
            answer: Answer | str = running("ask", card, words, patches)
    if isinstance(answer, str):
        cause = answer.replace(str(staged), model).rstrip(".")
        raise OverlayError(
            f"vLLM does not start with {model} on {card.name}: {cause}. Correct the "
            "model, the GPU or the options; if they do serve, report this."
        )
    return answer


def _stage(model: str, directory: Path) -> Path:
    if model in popular.MODELS and not Path(model).exists():
        popular.write_config(directory, model)
        return directory
    model_files.read_config(model)  # Report a bad name before vLLM is imported.
    return model_files.stage(model, directory)


def _outlook(patch: PatchStatus, answer: Answer) -> Outlook:
    if patch.state in ("applied", "upstream"):
        applied = Outlook(True, ["It is applied, and names no conditions."])
        return answer.outlooks.get(patch.name, applied)
    changes = ["Unset VLLM_OVERLAY_DISABLE."] if patch.state == "disabled" else []
    return Outlook(False, [f"It is not applied: {patch.reason}."], changes)


def describe(found: dict[str, Any]) -> Iterator[str]:
    ranks = found["tensor_parallel_size"]
    yield f"{found['model']} on {found['gpu']}, -tp {ranks}, vLLM {found['vllm']}"
    for kind in found["moe"]:
        shape = "E={} N={} K={} top-k={}".format(*kind["shape"].values())
        layers = f"{kind['layers']} MoE layer{'s' * (kind['layers'] > 1)}"
        yield f"{layers}: {kind['format']} {shape}, on vLLM's {kind['backend']}"
    yield ""
    for patch in sorted(found["patches"], key=lambda each: not each["active"]):
        yield f"{patch['name']}: {'on' if patch['active'] else 'off'}"
        yield from (f"  {line}" for line in patch["reason"].splitlines())
        yield from (f"  To change that: {change}" for change in patch["changes"])
        if patch["gain"]:
            yield f"  Nearest measured: {_quote(patch['gain'])}"
    if found["served_gain"]:
        yield f"\nNearest served, with all patches: {_quote(found['served_gain'])}"


def _quote(gain: dict[str, str]) -> str:
    return "{text} ({model}, {gpu}, vLLM {vllm}).".format(**gain)
