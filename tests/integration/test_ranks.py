# SPDX-License-Identifier: Apache-2.0
"""The overlay reaches Ray actors, and ranks that disagree do not start."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.marks import is_offered
from tests.repos import append
from tests.sandbox import SERIES, clean_environment, install_absent_gpu, run
from vllm_overlay.core import launch
from vllm_overlay.core.merge import current_merge
from vllm_overlay.harness import models
from vllm_overlay.harness.server import free_port

CLUSTER = Path(__file__).with_name("cluster")
LOOPBACK = {
    "GLOO_SOCKET_IFNAME": "lo",
    # Despite its name, this is what keeps Ray on 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
RANK = """
import datetime, importlib.util, sys
from vllm.distributed import init_distributed_environment
if importlib.util.find_spec("vllm.overlay_ranks"):
    from vllm import overlay_ranks
    overlay_ranks.REPORT_TIMEOUT = datetime.timedelta(seconds=3)
rank = int(sys.argv[1])
init_distributed_environment(3, rank, sys.argv[2], rank, backend="gloo")
"""


def test_ranks_that_share_no_driver_refuse_another_patch_set_and_none(tmp_path):
    def start(rank, disabled):
        env = launch.environment(VLLM_OVERLAY_DISABLE=disabled, **LOOPBACK)
        command = (sys.executable, "-c", RANK, rank, (tmp_path / "store").as_uri())
        return run("timeout", "300", *command, env=env, check=False)

    with ThreadPoolExecutor() as pool:
        ranks = list(pool.map(start, range(3), ["", "moe-dispatch", "all"]))
    for done in ranks[:2]:
        assert done.returncode == 1
        assert (
            f"rank 0: digest {current_merge().digest} (overlay-hooks, " in done.stderr
        )
        assert re.search(r"rank 1: digest \w+ \(overlay-hooks", done.stderr)
        assert "rank 2: stock vLLM" in done.stderr


def test_ranks_refuse_other_settings_and_name_each(tmp_path):
    (tmp_path / "dispatch-GPU.json").write_text("{}")
    others = {
        "VLLM_OVERLAY_MOE_BACKEND": "gemv",
        "VLLM_OVERLAY_MOE_TABLES": str(tmp_path),
        "VLLM_OVERLAY_INDEXER_BACKEND": "tiled",
        "VLLM_OVERLAY_INDEXER_WORKSPACE_MB": "64",
        "VLLM_OVERLAY_DSV4_PORTABLE": "1",
        "VLLM_OVERLAY_CONTEXT_BUCKETS": "off",
    } | ({"VLLM_OVERLAY_STEP_GRAPHS": "8"} if is_offered("step-graphs") else {})
    # The first two only spell the same values differently.
    spelled = {
        "VLLM_OVERLAY_CONTEXT_BUCKETS": " 4096, 2048",
        "VLLM_OVERLAY_MOE_BACKEND": "AUTO",
    }
    settings = [{"VLLM_OVERLAY_CONTEXT_BUCKETS": "2048,4096"}, spelled, others]

    def start(rank):
        env = launch.environment(**LOOPBACK, **settings[rank])
        command = (sys.executable, "-c", RANK, rank, (tmp_path / "store").as_uri())
        return run("timeout", "300", *command, env=env, check=False)

    with ThreadPoolExecutor() as pool:
        for done in pool.map(start, range(3)):
            assert done.returncode == 1
            named = re.findall(
                r"(VLLM_\w+)\n.* rank 0, rank 1: .*\n.* rank 2: ", done.stderr
            )
            assert set(named) == set(others)
            assert "rank 0, rank 1: 2048,4096\n" in done.stderr


def test_actors_are_given_every_setting_even_an_unset_one(monkeypatch):
    from vllm import overlay_ranks

    monkeypatch.setenv("VLLM_OVERLAY_CONTEXT_BUCKETS", "off")
    monkeypatch.setenv("VLLM_OVERLAY_MOE_TABLES", "/tables")
    monkeypatch.setenv("VLLM_OVERLAY_PATCHES", "/mine")
    variables = {"VLLM_OVERLAY_DSV4_PORTABLE": "1"}
    overlay_ranks.add_actor_variables(variables)
    assert set(overlay_ranks.settings()) <= set(variables)
    assert variables["VLLM_OVERLAY_CONTEXT_BUCKETS"] == "off"
    assert variables["VLLM_OVERLAY_DSV4_PORTABLE"] == ""
    assert variables["VLLM_OVERLAY_PATCHES"] == "/mine"


@contextmanager
def ray_cluster(*path, **variables):
    """Start Ray apart from any driver. Yield a function that runs a driver on it."""
    pytest.importorskip("ray")
    port = free_port()
    # Not pytest's directory, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        plugin = install_absent_gpu(work)
        base = clean_environment(**LOOPBACK, RAY_ADDRESS=f"127.0.0.1:{port}")
        base.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(32).hex())
        for name in ("VLLM_TARGET_DEVICE", "CUDA_VISIBLE_DEVICES"):
            base.pop(name, None)
        base["MODEL"] = f"{work}/model"
        unquantised = models.SMALL | {"quantization_config": None}
        models.write_config(Path(base["MODEL"]), unquantised)
        base["VLLM_OVERLAY_CACHE"] = os.environ["VLLM_OVERLAY_CACHE"]

        def environment(*first):
            entries = (*first, *plugin, base["PYTHONPATH"])
            return base | {"PYTHONPATH": os.pathsep.join(str(e) for e in entries if e)}

        def drive(*scenarios, overlay=True, **settings):
            env = environment(*[SERIES.overlay] * overlay) | settings
            done = run(sys.executable, CLUSTER / "driver.py", *scenarios, env=env)
            return list(map(json.loads, re.findall(r"RESULT (.*)", done.stdout)))

        options = (
            "start --head --block --node-ip-address=127.0.0.1 --num-cpus=2 "
            "--num-gpus=2 --include-dashboard=false --disable-usage-stats "
            f"--object-store-memory=100000000 --port={port} "
            f"--ray-client-server-port={free_port()}"
        )
        log = Path(work, "head.log")
        with log.open("w") as output:
            head = subprocess.Popen(
                [sys.executable, "-um", "ray.scripts.scripts", *options.split()],
                env=environment(*path) | variables | {"RAY_TMPDIR": work},
                cwd=work,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            while "Ray runtime started" not in log.read_text():
                assert head.poll() is None, log.read_text()
                time.sleep(0.5)
            yield drive
        finally:
            head.terminate()
            with suppress(subprocess.TimeoutExpired):
                head.wait(30)
            with suppress(ProcessLookupError):
                os.killpg(head.pid, signal.SIGKILL)


@pytest.mark.full
def test_ray_actors_get_the_drivers_overlay_or_are_refused(sandbox):
    append(sandbox.overlay / "vllm/overlay_envs.py", "# another release\n")
    # The node's own settings must not prevail, and its own PYTHONPATH must survive.
    node = {"VLLM_OVERLAY_DISABLE": "moe-dispatch", "VLLM_OVERLAY_DSV4_PORTABLE": "1"}
    with ray_cluster(**node) as drive:
        workers, engines, absent, different = drive(
            "workers",
            "engines",
            f"workers={sandbox.root / 'missing'}",
            f"engines={sandbox.overlay}",
            VLLM_OVERLAY_MOE_BACKEND="upstream",
        )
    digest = current_merge().digest
    assert [report[:2] for report in workers] == [[digest, "upstream"]] * 2
    assert engines == [digest]
    assert re.search(r"rank 0 on \S+, rank 1 on \S+: stock vLLM", absent)
    assert re.search(rf"rank 0 on \S+: digest (?!{digest})", different)
    assert all(f"the driver: digest {digest}" in each for each in (absent, different))


@pytest.mark.full
def test_ray_workers_with_the_overlay_refuse_a_stock_driver():
    with ray_cluster(SERIES.overlay) as drive:
        (refusal,) = drive("workers", overlay=False)
    assert "the driver: stock vLLM" in refusal
