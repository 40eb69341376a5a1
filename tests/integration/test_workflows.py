# SPDX-License-Identifier: Apache-2.0
import shutil

import pytest

from tests.sandbox import ROOT, clean_environment, run


def test_workflows_pass_actionlint(pytestconfig):
    tools = pytestconfig.cache.mkdir("tools") / "env"
    path = f"{tools}/bin:{clean_environment()['PATH']}"
    if not shutil.which("actionlint", path=path) and shutil.which("micromamba"):
        channel = ("--channel", "conda-forge", "--override-channels")
        run("micromamba", "create", "-qy", "-p", tools, *channel, "actionlint")
    if not shutil.which("actionlint", path=path):
        pytest.skip("needs actionlint, or micromamba to install it")
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    assert len(workflows) == 2
    done = run("actionlint", *workflows, env=clean_environment(PATH=path), check=False)
    assert (done.returncode, done.stdout) == (0, "")
