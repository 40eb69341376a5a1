# SPDX-License-Identifier: Apache-2.0
"""The command line: `run`, `check`, and what `bench` refuses."""

import json
import sys

import pytest

from tests.marks import full, needs_patch
from tests.sandbox import (
    PATCHES,
    SERIES,
    clean_environment,
    copy_patch_set,
    error_of,
    replace,
    run,
)
from vllm_overlay.commands.cli import parse
from vllm_overlay.commands.quickstart import names_a_model
from vllm_overlay.core import launch

WHERE = "import importlib.util as u; print(u.find_spec('vllm').origin)"


def cli(*arguments, cwd=None, check=True, **variables):
    env = clean_environment(**variables)
    start = f"import sys; sys.path.insert(0, {str(SERIES.overlay)!r}); "
    main = "from vllm_overlay.commands.cli import main; sys.exit(main())"
    command = (sys.executable, "-P", "-c", start + main, *arguments)
    return run(*command, env=env, cwd=cwd, check=check)


def test_run_is_not_hidden_by_a_checkout_in_the_working_directory(sandbox):
    done = cli("run", "--", sys.executable, "-c", WHERE, cwd=sandbox.site)
    assert done.stdout.strip() == str(SERIES.overlay / "vllm/__init__.py")


def test_run_starts_the_program_that_the_shell_would(tmp_path):
    (tmp_path / "vllm").write_text("#!/bin/sh\necho the shell\\'s\n")
    (tmp_path / "vllm").chmod(0o755)
    assert cli("run", "--", "vllm", PATH=tmp_path).stdout == "the shell's\n"


def test_run_refuses_a_path_that_pythonpath_cannot_hold(tmp_path):
    copy_patch_set(tmp_path / "a:b")
    command = (sys.executable, "-m", "vllm_overlay", "run", "true")
    done = run(*command, cwd=tmp_path / "a:b/overlay", check=False)
    assert "Move it to a directory without one" in error_of(done)


def test_run_passes_text_and_exit_status_through():
    words = ["two words", "$(id)", "; x", "--", "-h", ""]
    code = "import json, sys; print(json.dumps(sys.argv[1:])); sys.exit(7)"
    done = cli("run", "--", sys.executable, "-c", code, *words, check=False)
    assert (done.returncode, json.loads(done.stdout)) == (7, words)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run"], "no command given"),
        (["check", "--only", "moe"], "--only names moe. Choose from"),
        (["run", "--", "no-such-program"], "no such program on PATH"),
        (["bench", "moe", "--json", "/no/such/rows.json"], "cannot write"),
        (["bench", "moe", "--eager", "--retune"], "Leave out --eager"),
        (["bench", "moe"], "torch sees none"),
        (["bench", "serve", "qwen3-30b"], "torch sees none"),
    ],
)
def test_mistakes_get_a_short_error(arguments, expected):
    assert expected in error_of(cli(*arguments, check=False, CUDA_VISIBLE_DEVICES=""))


def test_bench_serve_passes_on_what_follows_the_dashes():
    options = parse(["bench", "serve", "m", "--json", "f", "--", "--json", "{}"])
    assert (options["output"].name, options["options"]) == ("f", ["--json", "{}"])


def test_batch_sizes_add_up_over_commas_spaces_and_repeats():
    options = parse(["bench", "serve", "m", "--batch", " 1, 4 ", "--batch=16"])
    assert options["batches"] == [1, 4, 16]


@pytest.mark.parametrize("text", ["", ",", "0", "1,x", "1.5", "-1"])
def test_a_bad_batch_size_is_named(text, capsys):
    with pytest.raises(SystemExit):
        parse(["bench", "serve", "m", f"--batch={text}"])
    assert "is not a whole number above 0" in capsys.readouterr().err


def test_bench_refuses_to_time_a_disabled_patch():
    done = cli("bench", "moe", check=False, VLLM_OVERLAY_DISABLE="moe-dispatch")
    assert "needs the patch moe-dispatch" in error_of(done)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], False),
        (["--port", "8001"], False),
        (["org/model", "--port", "8001"], True),
        (["--model=org/model"], True),
        (["--config", "serve.yaml"], True),
    ],
)
def test_quickstart_tells_a_model_from_options(arguments, named):
    assert names_a_model(arguments) is named


ON_A_CARD = """
import sys
from vllm_overlay.commands import check, cli
from vllm_overlay.harness.absent.cards import CARDS
check._find_card = lambda: CARDS["L40S"]
check.os.sched_getaffinity = lambda _: (0, 1)
check._emulate = lambda: check.os.environ.update(EMULATED="yes")
sys.exit(cli.main(sys.argv[1:]))
"""
WHERE_IT_RAN = """
import os
from vllm_overlay.harness.finding import Finding
def findings(device="cpu"):
    yield Finding(device, os.environ.get("EMULATED", "no"), "", True)
"""


def test_check_uses_the_gpu_for_the_patches_that_run_on_it(sandbox):
    sandbox.complete()
    for suite in ("msa_planner", "topk_mapper_bounds"):
        file = sandbox.overlay / f"vllm_overlay/suites/{suite}/check.py"
        file.write_text(WHERE_IT_RAN)
    words = ("check", "--only", "msa-planner,topk-mapper-bounds", "--json")
    rows = json.loads(sandbox.python("-c", ON_A_CARD, *words).stdout)["checks"]
    assert [(r["patch"], r["check"], r["device"], r["stock"]) for r in rows] == [
        ("msa-planner", "cpu", "cpu", "yes"),
        ("topk-mapper-bounds", "cuda", "cuda", "no"),
    ]


@needs_patch("linear-gemv")
@pytest.mark.parametrize(("asked", "device"), [("0", "cpu"), ("1", "cuda")])
def test_check_runs_the_cuda_kernels_on_another_gpu_if_asked(sandbox, asked, device):
    sandbox.complete()
    file = sandbox.overlay / "vllm_overlay/suites/linear_gemv/check.py"
    file.write_text(WHERE_IT_RAN)
    words = ("check", "--only", "linear-gemv", "--json")
    done = sandbox.python("-c", ON_A_CARD, *words, OTHER_GPUS=asked)
    assert [row["check"] for row in json.loads(done.stdout)["checks"]] == [device]


@pytest.mark.parametrize(("options", "count"), [([], 2), (["--quick"], 1)])
def test_a_quick_check_leaves_out_the_slow_rows(sandbox, options, count):
    file = sandbox.overlay / "vllm_overlay/suites/msa_planner/check.py"
    file.write_text(f"{WHERE_IT_RAN}slow_findings = findings")
    sandbox.complete()
    words = ("check", "--only", "msa-planner", "--json", *options)
    rows = json.loads(sandbox.python("-c", ON_A_CARD, *words).stdout)["checks"]
    assert len(rows) == count


def test_a_slow_check_holds_up_no_other_and_is_named(sandbox):
    """The first one ends only after the last has begun."""
    sandbox.complete()
    mark = sandbox.overlay / "began"
    waits = f"while not os.path.exists({str(mark)!r}): time.sleep(0.1)"
    for suite, code in {
        "msa_planner": f"import signal, time\nsignal.alarm(30)\n{waits}\ntime.sleep(1)",
        "rocm_dense_decode": "",
        "context_buckets": f"open({str(mark)!r}, 'w').close()",
    }.items():
        file = sandbox.overlay / f"vllm_overlay/suites/{suite}/check.py"
        file.write_text(WHERE_IT_RAN + code)
    only = ("--only", "msa-planner,rocm-dense-decode,context-buckets")
    done = sandbox.python("-c", ON_A_CARD, "check", *only)
    assert done.stderr.endswith("Checking msa-planner (2/3 done)...\n")


WITH_A_DRIVER = """
import sys
from vllm_overlay.commands import cli
from vllm_overlay.harness.absent import device
device._load_driver()
sys.exit(cli.main(sys.argv[1:]))
"""
# A check on a GPU starts in a process that has imported nothing of vLLM.
WITH_NOTHING_LOADED = """
import sys
from vllm_overlay.commands import check, cli
from vllm_overlay.harness.cpu import emulate_gpu
check._emulate = emulate_gpu
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("script", "patches"),
    [
        pytest.param(WITH_A_DRIVER, ["rocm-dense-decode"], id="driver"),
        pytest.param(
            WITH_NOTHING_LOADED,
            ["step-fusions"],
            id="nothing loaded",
            marks=needs_patch("step-fusions"),
        ),
        full(WITH_A_DRIVER, [], id="driver, all"),
        full(WITH_NOTHING_LOADED, [], id="nothing loaded, all"),
    ],
)
def test_check_passes_on_the_cpu_of_a_machine_with_a_gpu(script, patches):
    only = [f"--only={patch}" for patch in patches]
    env = launch.environment(CUDA_VISIBLE_DEVICES="")
    done = run(sys.executable, "-c", script, "check", "--json", *only, env=env)
    assert "ok" in {row["result"] for row in json.loads(done.stdout)["checks"]}


@pytest.mark.gpu
def test_check_passes_on_the_gpu():
    rows = json.loads(cli("check", "--json").stdout)["checks"]
    assert {row["device"] for row in rows} == {"cpu", "cuda"}


@pytest.mark.full
def test_a_check_that_crashes_takes_no_other_row_with_it(sandbox):
    sandbox.complete()
    suite = sandbox.overlay / "vllm_overlay/suites/msa_planner/check.py"
    crash = '    yield Finding("first", "", "", True)\n    import os\n'
    crash += '    os.write(2, b"a cause")\n    os.abort()\n'
    replace(suite, "    target = ", f"{crash}    target = ")
    only = ("--only", "msa-planner,topk-mapper-bounds")
    done = sandbox.cli("check", "--json", *only, check=False)
    report = json.loads(done.stdout)
    assert (done.returncode, report["passed"]) == (1, False)
    first, crashed, *others = (
        (row["patch"], row["result"]) for row in report["checks"]
    )
    assert (first, crashed) == (("msa-planner", "ok"), ("msa-planner", "FAILED"))
    assert set(others) == {("topk-mapper-bounds", "ok")}
    assert report["checks"][1]["overlay"] == "exit status -6. a cause"
    assert "msa-planner FAILED: it crashed" in done.stderr


@pytest.mark.full
def test_check_has_rows_for_every_patch_and_fails_on_a_broken_kernel(sandbox):
    sandbox.complete()
    kernels = sandbox.overlay / "vllm/model_executor/layers/fused_moe/dispatch"
    text = (kernels / "gemv_kernels.py").read_text()
    broken = text.replace("tl.where(gates > limit, limit, gates)", "gates")
    assert broken != text
    (kernels / "gemv_kernels.py").write_text(broken)
    done = sandbox.cli("check", check=False)
    assert done.returncode == 1
    rows = [line for line in done.stdout.splitlines() if line.startswith("|")][2:]
    assert {row.split()[1] for row in rows} == {patch.name for patch in PATCHES}
    failed = [row for row in rows if "| FAILED" in row]
    assert ["clamp" in row for row in failed] == [True]
    assert all("| ok" in row or "on the GPU" in row for row in set(rows) - set(failed))
