# SPDX-License-Identifier: Apache-2.0
"""`tests/integration/test_default_choices.py` shows that a real worker gets here."""

import pytest

from vllm.overlay import lifecycle
from vllm.overlay.fast_path import FastPath


@pytest.fixture
def offers(tmp_path, monkeypatch):
    (tmp_path / "has_one.py").write_text("def offer(): return 1")
    (tmp_path / "is_broken.py").write_text("import no_such_library")
    monkeypatch.syspath_prepend(tmp_path)

    def run(stage, *names):
        paths = [FastPath("", "", offer=("before_capture", name)) for name in names]
        monkeypatch.setattr(lifecycle, "fast_paths", lambda: paths)
        return [offer() for _, offer in lifecycle.offers(stage)]

    return run


def test_a_path_is_called_at_its_stage_unless_its_patch_is_left_out(offers):
    assert offers("before_capture", "vllm.left_out.start.go", "has_one.offer") == [1]
    assert offers("before_warm_up", "has_one.offer") == []


def test_a_module_that_fails_to_import_is_not_taken_for_a_missing_one(offers):
    with pytest.raises(ModuleNotFoundError, match="no_such_library"):
        offers("before_capture", "is_broken.go")
