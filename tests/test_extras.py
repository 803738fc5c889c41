"""A missing optional dependency is reported with the command that installs it."""

import importlib
import re
import sys

import pytest
from typer.testing import CliRunner

from sf3d_jax.cli.main import app


def format_install_command(extra):
    return f'pip install "sf3d-jax[{extra}]"'


@pytest.mark.parametrize(
    ("module", "missing_package"),
    [("gym", "gymnasium"), ("zoo", "gymnasium"), ("zoo", "pettingzoo")],
)
def test_an_adapter_names_its_extra(monkeypatch, module, missing_package):
    for name in ("sf3d_jax.adapters", f"sf3d_jax.adapters.{module}"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, missing_package, None)
    with pytest.raises(
        ImportError,
        match=f"{missing_package}; run: {re.escape(format_install_command('adapters'))}",
    ):
        importlib.import_module(f"sf3d_jax.adapters.{module}")


def test_missing_tensorboard_is_reported_before_any_file_is_written(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    result = CliRunner().invoke(
        app, ["train", "l0", "--tensorboard", "--out", str(tmp_path / "run")]
    )
    assert (result.exit_code, result.stderr.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert format_install_command("tensorboard") in result.stderr
