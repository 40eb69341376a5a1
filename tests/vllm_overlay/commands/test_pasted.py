# SPDX-License-Identifier: Apache-2.0
import shlex

import pytest

from vllm_overlay.commands import cli
from vllm_overlay.commands.pasted import bench_command

DRAFTS = '{"method": "mtp", "model": "a#b"}'
OPTIONS = [
    "-tp",
    "2",
    "--gpu-memory-utilization",
    "0.9",
    "--speculative-config",
    DRAFTS,
]
LINE = shlex.join(OPTIONS)
RECIPE = f"""
# Two cards.
export VLLM_OVERLAY_DISABLE=linear-gemv
PYTHONPATH=overlay vllm serve org/model \\\x20
  {LINE} \\
"""


def parsed(*words):
    found = cli.parse(["explain", *words])
    return found["model"], found["gpu"], found["as_json"], found["options"]


@pytest.mark.parametrize(
    "command",
    [
        f"org/model --gpu H100 --json -- {LINE}",
        f"--gpu H100 --json vllm serve org/model {LINE}",
        f"--gpu H100 --json -- A=1 .venv/bin/vllm serve org/model {LINE}",
        f"vllm serve {LINE} --model org/model --gpu H100 --json",
        f"--json {shlex.quote(f'vllm serve org/model {LINE}')} --gpu=H100",
    ],
)
def test_a_command_is_taken_in_each_form(command):
    assert parsed(*shlex.split(command)) == ("org/model", "H100", True, OPTIONS)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_recipe_is_taken_with_its_variables(newline):
    recipe = RECIPE.replace("\n", newline)
    assert parsed(recipe) == ("org/model", None, False, OPTIONS)
    variables = cli.parse(["explain", recipe])["variables"]
    assert variables == {"VLLM_OVERLAY_DISABLE": "linear-gemv"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("vllm serve -tp 2", "names no model"),
        ("vllm serve m '{", "No closing quotation"),
    ],
)
def test_a_broken_command_is_refused(capsys, command, message):
    assert cli.main(["explain", command]) == 1
    assert message in capsys.readouterr().err


def test_the_benchmarks_command_has_the_options_and_no_secret():
    secrets = ["--api-key", "a", "b", "--hf_token=c", "--port", "1"]
    variables = {"VLLM_A": "$(x) y", "VLLM_API_KEY": "d", "HF_TOKEN": "e"}
    command = bench_command("my model", [*secrets, *OPTIONS], variables)
    setting, _, *words = shlex.split(command)
    found = cli.parse(words)
    assert setting == "VLLM_A=$(x) y" and command.startswith("VLLM_A='")
    assert (found["model"], found["options"]) == ("my model", OPTIONS)
