# SPDX-License-Identifier: Apache-2.0
"""`tests/integration/test_default_choices.py` shows that a real worker gets here."""

import pytest

from vllm.overlay import lifecycle
from vllm.overlay.fast_path import FastPath


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    (tmp_path / "notes_it.py").write_text("def note(worker): worker.append(1)")
    (tmp_path / "is_broken.py").write_text("import no_such_library")
    monkeypatch.syspath_prepend(tmp_path)

    def run(stage, *names):
        paths = [FastPath("", "", prepare={"before_capture": name}) for name in names]
        monkeypatch.setattr(lifecycle, "fast_paths", lambda: paths)
        lifecycle.prepare_fast_paths(worker := [], stage)
        return worker

    return run


def test_a_path_is_called_at_its_stage_unless_its_patch_is_left_out(prepare):
    assert prepare("before_capture", "vllm.left_out.start.go", "notes_it.note") == [1]
    assert prepare("before_warm_up", "notes_it.note") == []


def test_a_module_that_fails_to_import_is_not_taken_for_a_missing_one(prepare):
    with pytest.raises(ModuleNotFoundError, match="no_such_library"):
        prepare("before_capture", "is_broken.go")
