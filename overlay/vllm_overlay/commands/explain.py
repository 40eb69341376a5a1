# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay explain`: which patches run for a model, a card and vLLM's options."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_overlay.commands.explain_probe import Answer
from vllm_overlay.commands.pasted import bench_command
from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.merge import PatchStatus, current_merge
from vllm_overlay.core.output import announce
from vllm_overlay.harness import engine, gains, model_files
from vllm_overlay.harness.absent.cards import CARDS, Card, find_card, local_card
from vllm_overlay.harness.outlook import Outlook
from vllm_overlay.suites.popular import models as popular
from vllm_overlay.suites.serving.choices import BUILT_IN

_SHAPE = ("experts", "intermediate", "hidden", "top_k")
# The fast paths that every served figure had.
_SERVED_WITH = ("moe-dispatch", "step-graphs", "linear-gemv", "decode-attention")


class Engine(engine.Engine):
    probe = f"{__package__}.explain_probe:Probe"


def explain(
    model: str,
    gpu: str | None = None,
    tensor_parallel_size: int | None = None,
    as_json: bool = False,
    options: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> None:
    os.environ.update(variables or {})
    os.environ.pop("VLLM_OVERLAY_METRICS_ADDRESS", None)  # It is your server's.
    card = (local_card() or CARDS["H200"]) if gpu is None else find_card(gpu)
    found = explanation(model, card, tensor_parallel_size, options)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print("\n".join(describe(found)))
    words = _words(tensor_parallel_size, options)
    # `bench serve` has weights for only some of the names that `explain` knows.
    has_weights = model in BUILT_IN or not (_is_popular(model) or Path(model).is_file())
    command = bench_command(
        model if has_weights else "CHECKPOINT", words, variables or {}
    )
    print(f"To measure yours: {command}")


def _words(ranks: int | None, options: Sequence[str]) -> list[str]:
    return [*([f"--tensor-parallel-size={ranks}"] if ranks else []), *options]


def _is_popular(model: str) -> bool:
    return model in popular.MODELS and not Path(model).exists()


def explanation(
    model: str, card: Card, ranks: int | None = None, options: Sequence[str] = ()
) -> dict[str, Any]:
    merge = current_merge()
    words = _words(ranks, options)
    answer = _ask(model, card, words, merge.names("applied") + merge.names("upstream"))
    if ranks not in (None, answer.ranks):
        raise OverlayError(
            f"-tp is {ranks}, but vLLM's options make it {answer.ranks}. Give it once."
        )
    first_format, _, shape = next(iter(answer.layers), (None, None, ()))

    def gain(patch: str, like: dict[str, str]) -> dict[str, Any] | None:
        return _fields(gains.nearest(patch, like, shape, card.name))

    outlooks = {each.name: _outlook(each, answer) for each in merge.patches}
    served = None
    if answer.is_plain and all(outlooks[name].active for name in _SERVED_WITH):
        like = {"family": answer.family, "format": first_format or ""}
        served = gains.alike(
            gains.SERVED, like | {"vllm": merge.vllm_version}, shape, card.name
        )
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
        "served_gain": _fields(served),
        "warnings": answer.warnings,
    }


def _fields(gain: gains.Gain | None) -> dict[str, Any] | None:
    names = ("text", "model", "gpu", "vllm")
    return {name: getattr(gain, name) for name in names} if gain else None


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
    if _is_popular(model):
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
    yield from (f"Warning: {each}" for each in found["warnings"])
    yield ""
    for patch in sorted(found["patches"], key=lambda each: not each["active"]):
        yield f"{patch['name']}: {'on' if patch['active'] else 'off'}"
        yield from (f"  {line}" for line in patch["reason"].splitlines())
        yield from (f"  To change that: {change}" for change in patch["changes"])
        if patch["gain"]:
            yield f"  Nearest measured: {_quote(patch['gain'])}"
    if found["served_gain"]:
        gain = _quote(found["served_gain"])
        yield f"\nServed with all patches, on one GPU and with no speculation: {gain}"
    else:
        yield "\nNo server like this one has been measured."


def _quote(gain: dict[str, str]) -> str:
    return "{text} ({model}, {gpu}, vLLM {vllm}).".format(**gain)
