import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def enter_released_copy(tmp_path, monkeypatch):
    """Run each test inside a temporary copy of the files that release e0662e5 wrote."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "e0662e5", tmp_path / "released"))
