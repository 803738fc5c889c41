import json
import shutil

import filelock
import pytest

import sf3d_jax as sf3d
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator

SETTINGS = {"conditions": "mu0.05", "worlds": 200, "duration": 1}


class SimulatedInterrupt(Exception):
    pass


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


@pytest.fixture(scope="module")
def complete_directory(tmp_path_factory):
    return sf3d.evaluate(out=tmp_path_factory.mktemp("finished"), **SETTINGS).folder


@pytest.fixture
def copied_directory(complete_directory, tmp_path):
    return shutil.copytree(complete_directory, tmp_path / "copy")


def test_a_result_directory_contains_the_four_files_and_records_provenance(complete_directory):
    expected_files = {"vehicles.parquet", "summary.json", "manifest.json", "report.html"}
    assert read_files(complete_directory).keys() == expected_files
    manifest = sf3d.load_results(complete_directory).manifest
    assert (manifest["format_version"], manifest["config"]["worlds"]) == (2, 200)
    reference_digests, icy_digests = (cell["digests"] for cell in manifest["digests"])
    assert [key for key in reference_digests if reference_digests[key] != icy_digests[key]] == [
        "terrain"
    ]


def test_a_complete_run_is_not_simulated_again(complete_directory, copied_directory, monkeypatch):
    monkeypatch.delattr(PairedEvaluator, "run_jobs")
    reused_results = sf3d.evaluate(out=copied_directory, **SETTINGS)
    assert reused_results.reused
    assert reused_results.cells == sf3d.load_results(complete_directory).cells


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_an_interrupted_run_resumes_from_its_last_valid_shard(
    complete_directory, tmp_path, is_corrupt
):
    def interrupt_at_end(completed_count, total_count):
        if completed_count == total_count:
            raise SimulatedInterrupt

    with pytest.raises(SimulatedInterrupt):
        sf3d.evaluate(out=tmp_path, progress=interrupt_at_end, **SETTINGS)
    with pytest.raises(sf3d.InputError, match="run is incomplete"):
        sf3d.load_results(tmp_path)
    shard_paths = sorted((tmp_path / "parts").iterdir())
    if is_corrupt:
        shard_paths[-1].write_bytes(shard_paths[-1].read_bytes()[:-100])
    progress_values = []
    sf3d.evaluate(
        out=tmp_path,
        progress=lambda completed_count, total_count: progress_values.append(completed_count),
        **SETTINGS,
    )
    last_shard_start = int(shard_paths[-1].stem)
    if is_corrupt:
        assert progress_values[0] == last_shard_start
    else:
        assert last_shard_start < progress_values[0] < 400
    assert read_files(tmp_path) == read_files(complete_directory)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"worlds": 100}, "worlds was 200, now 100"),
        ({"vehicle": {"mass": 1600}}, "vehicle.mass was"),
        ({"controllers": {"idm": sf3d.IDM(desired_speed=9.0)}}, "controller_digest.idm was"),
    ],
)
def test_a_directory_with_another_run_is_rejected_unmodified(
    complete_directory, copied_directory, overrides, message
):
    with pytest.raises(sf3d.InputError, match=message):
        sf3d.evaluate(out=copied_directory, **SETTINGS | overrides)
    assert read_files(copied_directory) == read_files(complete_directory)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("notes.txt", "user data"),
        ("manifest.json", "[]"),
        ("manifest.json", '{"format_version": 1}'),
    ],
)
def test_an_unrelated_directory_is_rejected_unmodified(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(sf3d.InputError, match=r"did not create|not a result directory"):
        sf3d.evaluate(out=tmp_path, **SETTINGS)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [(name, content)]


def test_a_second_writer_is_rejected(copied_directory):
    with (
        filelock.FileLock(copied_directory / ".lock"),
        pytest.raises(sf3d.InputError, match="another run"),
    ):
        sf3d.evaluate(out=copied_directory, **SETTINGS)


@pytest.mark.parametrize(
    ("edit_manifest", "message"),
    [
        (lambda manifest: manifest.update(format_version=3), "upgrade sf3d-jax"),
        (lambda manifest: manifest.update(format_version=1), "run it again"),
        (lambda manifest: manifest["digests"][1]["digests"].update(routes="0"), "differ in routes"),
    ],
)
def test_manifest_with_another_version_or_mismatched_digests_is_rejected(
    copied_directory, edit_manifest, message
):
    manifest = json.loads((copied_directory / "manifest.json").read_text())
    edit_manifest(manifest)
    (copied_directory / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(sf3d.InputError, match=message):
        sf3d.load_results(copied_directory)


def test_run_with_a_missing_output_file_is_recomputed(complete_directory, copied_directory):
    (copied_directory / "report.html").unlink()
    sf3d.evaluate(out=copied_directory, **SETTINGS)
    assert read_files(copied_directory) == read_files(complete_directory)


def test_output_file_with_a_mismatched_digest_is_rejected(copied_directory):
    (copied_directory / "summary.json").write_text('{"cells": []}')
    with pytest.raises(sf3d.InputError, match=r"summary.json does not match its digest"):
        sf3d.evaluate(out=copied_directory, **SETTINGS)


def test_a_run_without_partial_results_can_be_overwritten(complete_directory, tmp_path):
    def interrupt_run(completed_count, total_count):
        raise SimulatedInterrupt

    with pytest.raises(SimulatedInterrupt):
        sf3d.evaluate(out=tmp_path, progress=interrupt_run, **SETTINGS | {"seed": 1})
    assert not sf3d.evaluate(out=tmp_path, **SETTINGS).reused
    assert read_files(tmp_path) == read_files(complete_directory)
