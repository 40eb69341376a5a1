# SPDX-License-Identifier: Apache-2.0
import shutil

import pytest

from tests.repos import Project, excerpt, git, make_repo
from tests.sandbox import SERIES


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def tree(sdist, tmp_path):
    """An unpacked excerpt of the base version, at an awkward path."""
    return excerpt(sdist(SERIES.release()), tmp_path / "my vllm $(x) é")


@pytest.fixture
def repo(tree):
    return make_repo(tree)


@pytest.fixture(scope="session")
def whole_repo(sdist, tmp_path_factory):
    """The whole base version, which tests clone."""
    directory = tmp_path_factory.mktemp("whole") / "vllm"
    shutil.copytree(sdist(SERIES.release()), directory)
    git(make_repo(directory), "tag", f"v{SERIES.release()}")
    return directory
