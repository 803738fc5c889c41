import dataclasses
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import sf3d_jax as sf3d
from sf3d_jax.workflows.replay import run, world_resimulation
from sf3d_jax.workflows.replay.page import render_replay
from sf3d_jax.workflows.replay.payload import build_replay_payload
from sf3d_jax.workflows.replay.world_resimulation import resimulate_world

CONTROLLER_NAME, ICE_CONDITION = "<b>=1+1</script>", "$x^$ <i>ice"
CONTROLLERS = {CONTROLLER_NAME: sf3d.IDM()}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    custom_conditions = {ICE_CONDITION: {"mu": 0.05, "grade": -4}}
    settings = {
        "custom_conditions": custom_conditions,
        "conditions": ["mu0.5", ICE_CONDITION],
        "duration": 30,
    }
    return sf3d.evaluate(controllers=CONTROLLERS, out=tmp_path_factory.mktemp("run"), **settings)


@pytest.fixture(scope="module")
def failure_row(results):
    """Return the stored row of the earliest failure."""
    rows = [row for row in results.vehicles.to_pylist() if row["failure"]]
    return min(rows, key=lambda row: row["failure_time"])


@pytest.fixture(scope="module")
def check_rows_spy():
    return mock.Mock(wraps=world_resimulation.check_rows_match)


@pytest.fixture(scope="module")
def pair(results, failure_row, check_rows_spy):
    with mock.patch.object(world_resimulation, "check_rows_match", check_rows_spy):
        return resimulate_world(results, failure_row["scene_seed"], ICE_CONDITION, CONTROLLERS)


@pytest.fixture
def write_replay(results, pair, monkeypatch):
    """Return a wrapper of `sf3d.replay` that reuses `pair` instead of resimulating the world."""
    monkeypatch.setattr(run, "resimulate_world", lambda *_: pair)
    return lambda **options: sf3d.replay(results.folder, pair.seed, ICE_CONDITION, **options)


def test_resimulated_rows_are_bit_identical_to_the_stored_rows(results, pair, check_rows_spy):
    stored_rows = results.vehicles.to_pylist()
    resimulated_rows = {
        call.args[0][0]["condition"]: call.args[0] for call in check_rows_spy.mock_calls
    }
    for replay in pair.trajectories:
        key = (replay.name, pair.seed)
        rows = [row for row in stored_rows if (row["condition"], row["scene_seed"]) == key]
        assert resimulated_rows[replay.name] == rows
        np.testing.assert_array_equal(replay.trajectory.x[-1], [row["final_x"] for row in rows])
        assert [(vehicle.failure_time, vehicle.passage_time) for vehicle in replay.vehicles] == [
            (row["failure_time"], row["passage_time"]) for row in rows
        ]


def test_tires_saturate_only_on_ice_and_dry_acceleration_tracks_the_request(pair):
    dry_payload, icy_payload = build_replay_payload(pair, 0).conditions
    assert (
        np.hypot(dry_payload.longitudinal_utilization, dry_payload.lateral_utilization).max() < 0.7
    )
    np.testing.assert_allclose(
        np.hypot(icy_payload.longitudinal_utilization, icy_payload.lateral_utilization).max(),
        1,
        atol=1e-3,
    )
    resistance = 0.012 * 9.81 + 0.36 * dry_payload.speed[0] ** 2 / 1500
    # A quantile, not the maximum: a frame spans six requests but records only the first.
    assert (
        np.quantile(np.abs(dry_payload.realized[0] - (dry_payload.requested[0] - resistance)), 0.95)
        < 0.03
    )
    np.testing.assert_allclose(icy_payload.heights[0].min(), -0.04 * 120, atol=0.01)


def test_resimulation_that_differs_from_the_stored_rows_reports_the_changed_input(results, pair):
    with pytest.raises(sf3d.InputError, match=r"differs from the .*changed inputs: controller"):
        resimulate_world(
            results, pair.seed, ICE_CONDITION, {CONTROLLER_NAME: sf3d.IDM(desired_speed=16.9)}
        )


@pytest.mark.parametrize(
    ("world", "condition", "controller", "message"),
    [
        (5, ICE_CONDITION, CONTROLLERS, "seeds 100000 to 100031, not 5"),
        (100_000, "mu0.6", CONTROLLERS, "did you mean 'mu0.5'"),
        (100_000, ICE_CONDITION, "pdm", "must be one of <b>"),
    ],
)
def test_unknown_world_condition_or_controller_is_rejected(
    results, world, condition, controller, message
):
    with pytest.raises(sf3d.InputError, match=message):
        resimulate_world(results, world, condition, controller)


def test_user_code_named_only_in_the_manifest_is_not_executed(results):
    config = results.manifest["config"] | {"controllers": ["some_module:factory"]}
    edited_results = dataclasses.replace(results, manifest=results.manifest | {"config": config})
    for empty_controller in (None, "", {}):
        with pytest.raises(sf3d.InputError, match="name it with --controller"):
            resimulate_world(edited_results, 100_000, ICE_CONDITION, empty_controller)


def test_after_a_fault_a_vehicle_has_a_position_and_no_metrics(pair):
    reference_replay, replay = pair.trajectories
    is_present = replay.trajectory.is_present.copy()
    is_present[50:, 0] = False
    faulty_replay = dataclasses.replace(
        replay, trajectory=replay.trajectory.replace(is_present=is_present)
    )
    faulty_pair = dataclasses.replace(pair, trajectories=(reference_replay, faulty_replay))
    payload = build_replay_payload(faulty_pair, 0)
    condition = payload.conditions[1]
    assert (
        np.isnan(condition.realized[0, 49:]).all()
        and np.isnan(condition.lateral_utilization[0, :, 49:]).all()
    )
    assert np.isfinite(condition.speed[0, :49]).all() and "NaN" not in render_replay(payload)


def test_gif_has_multiple_frames_and_a_different_file_is_never_overwritten(write_replay, tmp_path):
    with Image.open(write_replay(out=tmp_path / "a.gif")) as animation:
        assert animation.n_frames > 20
    png_content = write_replay(out=tmp_path / "a.png").read_bytes()
    assert write_replay(out=tmp_path / "a.png").read_bytes() == png_content
    with pytest.raises(sf3d.InputError, match="already exists with different content"):
        write_replay(out=tmp_path / "a.png", vehicle=0)
    with pytest.raises(sf3d.InputError, match=r"must end in \.html"):
        write_replay(out=tmp_path / "a.mp4")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_page_plays_and_seeks_offline_and_escapes_names(write_replay, pair, failure_row):
    path = write_replay()
    errors, requests = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        expect(page.locator("h1")).to_have_text(f"{CONTROLLER_NAME} in world {pair.seed}")
        expect(page.locator("h2").last).to_contain_text(ICE_CONDITION)
        assert page.locator("b, i").count() == 0

        page.click("#play")
        expect(page.locator("#clock")).not_to_have_text("0.0 s")
        page.click("#failure")
        expect(page.locator("#clock")).to_have_text(
            f"{np.ceil(failure_row['failure_time'] * 10) / 10} s"
        )
        car = page.locator(".road").last.locator(".car").nth(failure_row["vehicle"])
        expect(car).to_have_attribute("fill", "#d55e00")
        page.fill("#time", "10")
        expect(car).to_have_attribute("fill", "#0072b2")
        page.select_option("#vehicle", "0")
        expect(page.locator("h2").first).to_contain_text("vehicle 0, passes at")
        browser.close()
    assert (errors, requests) == ([], [path.as_uri()])
