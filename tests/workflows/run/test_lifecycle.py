import hashlib
import json

import pytest

from sf3d_jax.errors import InputError
from sf3d_jax.workflows.run.directory_format import RunDirectoryFormat
from sf3d_jax.workflows.run.lifecycle import open_run

FORMAT = RunDirectoryFormat("test", 1, "test", ("shards/*",), ("a.txt",), ("a.txt",), ("shards",))
MANIFEST = FORMAT.build_manifest({"seed": 0}, {})


def read_manifest(directory):
    return json.loads((directory / "manifest.json").read_bytes())


def test_an_interrupted_run_keeps_its_partial_results_until_it_completes(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_run(FORMAT, MANIFEST, tmp_path):
        (tmp_path / "shards").mkdir()
        (tmp_path / "shards/0").touch()
        raise KeyboardInterrupt
    assert read_manifest(tmp_path) == MANIFEST
    other_manifest = FORMAT.build_manifest({"seed": 1}, {})
    with (
        pytest.raises(InputError, match="seed was 0, now 1"),
        open_run(FORMAT, other_manifest, tmp_path),
    ):
        pass
    with open_run(FORMAT, MANIFEST, tmp_path) as run:
        assert not run.was_complete and (tmp_path / "shards/0").exists()
        run.write_output("a.txt", "result")
    digests = {"a.txt": hashlib.sha256(b"result").hexdigest()}
    assert read_manifest(tmp_path) == MANIFEST | {"complete": True, "files": digests}
    assert not (tmp_path / "shards").exists()


def test_a_complete_manifest_is_replaced_only_together_with_the_outputs(tmp_path):
    for version, writes_output, expected_version in [(1, True, 1), (2, False, 1), (3, True, 3)]:
        with open_run(FORMAT, MANIFEST | {"versions": version}, tmp_path) as run:
            assert run.was_complete == (version > 1)
            if writes_output:
                run.write_output("a.txt", "result")
        assert read_manifest(tmp_path)["versions"] == expected_version


def test_a_deferred_lock_creates_no_directory_until_acquired_and_then_excludes_writers(tmp_path):
    with open_run(FORMAT, MANIFEST, None, tmp_path, defer_lock=True) as run:
        assert not any(tmp_path.iterdir())
        run.acquire_lock()
        with (
            pytest.raises(InputError, match="another run is writing"),
            open_run(FORMAT, MANIFEST, run.directory),
        ):
            pass
        run.write_output("a.txt", "result")
    assert read_manifest(run.directory)["complete"]
