from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scenariogeneration import xosc

import sf3d_jax as sf3d
from helpers.early_stop import disable_early_stop
from sf3d_jax.formats.loader import read_source
from sf3d_jax.formats.properties import ActorProperties
from sf3d_jax.formats.xml import read_xml
from sf3d_jax.sim.scene.signals import Signal
from sf3d_jax.sim.scripting.actions import ChangeOffset, ChangeSpeed, Place
from sf3d_jax.sim.scripting.events import Event
from sf3d_jax.sim.scripting.triggers import after
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.tasks.scenarios.layout import Layout
from sf3d_jax.tasks.scenarios.parameter_space import Parameter
from sf3d_jax.tasks.scenarios.template import Actor, Scenario, Template
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator
from sf3d_jax.workflows.export.conversion import build_entities, iter_omitted_features
from sf3d_jax.workflows.export.recording import record_scenario
from sf3d_jax.workflows.export.run import export
from sf3d_jax.workflows.library.library import Library
from sf3d_jax.workflows.replay import run
from sf3d_jax.workflows.replay.payload import build_replay_payload
from sf3d_jax.workflows.replay.scenario_resimulation import resimulate_scenario

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")
VALUES = {"gap": 20.0, "friction": 0.15, "grade": -6.0, "water": 0.5, "noise": 0.1}


def build_cut_in(values):
    """Build a scenario with a braking cut-in, a spawned cone and a signal that is red from 3 s."""
    actors = [
        Actor(speed=14.0),
        Actor(values["gap"], 3.5, 12.0, kind="van"),
        Actor(kind="cone", hidden=True),
    ]
    events = [
        Event(None, [ChangeOffset(1, 0.0, 2.0), ChangeSpeed(1, 0.0, rate=3.0)]),
        Event(after(1.0), [Place(2, 40.0, -3.0)]),
    ]
    return Scenario(actors, events, [Signal(60.0, green=1.0, amber=2.0)])


TEMPLATE = Template(
    "cut_in_with_cone", {"gap": Parameter.number([10, 30])}, build_cut_in, Layout(left=1), 5.0
)


@pytest.fixture(scope="module")
def sweep():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "sf3d_jax.execution.backend.CPU_TILE", 2
        )  # padding is slow without optimization
        yield sf3d.Sweep("cut_in_with_cone", family=TEMPLATE, max_world_count=2)


@pytest.fixture(scope="module")
def library(tmp_path_factory, sweep):
    """Yield the path of a library with one scenario, whose loading reuses `sweep`."""
    path = tmp_path_factory.mktemp("library") / "stored.duckdb"
    with Library(path, write=True) as scenario_library:
        assert scenario_library.add(sweep, sweep.pair(sweep.space.read(VALUES), 7)) == [1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "sf3d_jax.workflows.library.sweep_factory.build_sweep_from_config", lambda *_: sweep
        )
        yield path


@pytest.fixture(scope="module")
def export_result(library):
    return export(1, library.parent / "a b.xosc", library=library, template=TEMPLATE)


@pytest.fixture(scope="module")
def pair(sweep):
    return resimulate_scenario(sweep, sweep.space.read(VALUES), 7, "title", stored_verdict="pass")


def test_exported_vertices_match_the_closed_form_and_the_road_encodes_the_condition(export_result):
    [vertices] = read_xml(export_result.scenario).xpath("//ManeuverGroup[@name='Van1']//Polyline")
    vertex_times = np.array([float(vertex.get("time")) for vertex in vertices])
    x, y, z = (np.array(vertices.xpath(f".//WorldPosition/@{axis}"), float) for axis in "xyz")
    np.testing.assert_allclose(
        y, 1.75 * (1 + np.cos(np.pi * np.minimum(vertex_times / 2, 1))), atol=1e-3
    )
    assert np.hypot(np.diff(x), np.diff(y)).sum() == pytest.approx(12**2 / 6, abs=0.02)
    np.testing.assert_allclose(z, -0.06 * x, atol=1e-4)
    for lane in read_source(export_result.road).lanes:
        np.testing.assert_allclose(lane.left[:, 2], -0.06 * lane.left[:, 0], atol=1e-3)
        assert set(lane.friction) == {0.15}


@pytest.mark.slow
def test_evaluator_reproduces_every_trajectory_from_the_exported_files(export_result, pair):
    evaluator = PairedEvaluator(load_config(scene=export_result.scenario, conditions="reference"))
    executor = evaluator.executor
    seeds = np.array([evaluator.config.seed])
    expected_trajectory = pair.trajectories[1].trajectory
    worlds = evaluator.build_worlds(np.zeros(1, int), seeds)
    controller = executor.replicate_inputs(sf3d.IDM())
    origin = evaluator.definition.maps.get_map(seeds[0]).origin
    episode = evaluator.runner.start_episodes(worlds, controller)
    for x, y, is_present in zip(
        expected_trajectory.x, expected_trajectory.y, expected_trajectory.is_present, strict=True
    ):
        state = executor.gather_to_host(episode.state, 1)
        position = state.motion.position
        position_error = np.hypot(
            position.x[:, 0] + origin[0] - x, position.y[:, 0] + origin[1] - y
        )
        assert (
            list(state.present[:, 0]) == list(is_present) and position_error[is_present].max() < 0.1
        )
        episode = evaluator.runner.advance_episodes(worlds, controller, episode, 1)


@pytest.mark.slow
def test_early_stop_at_the_stop_trigger_gives_the_same_rows_as_a_full_run(export_result):
    evaluator = PairedEvaluator(
        load_config(scene=export_result.scenario, conditions="reference", duration=30)
    )
    [rows] = evaluator.run_jobs(range(1))
    last_passage_tick = 60 * max(filter(None, rows["passage_time"].to_pylist()))
    assert 0 <= evaluator.simulated_tick_count - last_passage_tick < 6
    with disable_early_stop(evaluator.runner):
        assert list(evaluator.run_jobs(range(1))) == [rows]


def test_interpolated_route_preserves_a_circular_arc():
    angles = np.linspace(0, 1, 11)
    circle = np.c_[50 * np.sin(angles), 50 - 50 * np.cos(angles), angles]
    points = ActorProperties(route=circle).interpolate_route()
    np.testing.assert_allclose(np.hypot(*(points - [0, 50]).T), 50, atol=1e-3)
    np.testing.assert_allclose(np.hypot(*np.diff(points, axis=0).T), 0.1, atol=1e-5)


def test_scenariogeneration_validates_and_parses_the_export(export_result, recwarn):
    document = xosc.ParseOpenScenario(str(export_result.scenario))
    entity_names = [entity.name for entity in document.entities.scenario_objects]
    assert entity_names == ["Ego", "Van1", "Cone2"]
    assert not [warning for warning in recwarn if "valid" in str(warning.message)]


def test_export_is_byte_identical_and_writes_nothing_if_an_output_conflicts(
    export_result, library, tmp_path
):
    options = {"library": library, "template": TEMPLATE}
    assert export(1, export_result.scenario, **options) == export_result
    (tmp_path / "existing.xosc").write_text("user data")
    with pytest.raises(sf3d.InputError, match="already exists with different content"):
        export(1, tmp_path / "existing.xosc", **options)
    with pytest.raises(sf3d.InputError, match="pass --template to run the user code"):
        export(1, tmp_path / "new.xosc", library=library)
    assert [path.name for path in tmp_path.iterdir()] == ["existing.xosc"]


def test_the_ego_has_either_a_controller_or_its_trajectory(export_result, library, tmp_path):
    options = {"library": library, "template": TEMPLATE, "ego_trajectory": True}
    trajectory_result = export(1, tmp_path / "a.xosc", **options)
    paths = ("ActivateControllerAction", "*[@name='Ego']//Shape")
    for result, expected_counts in ((export_result, (1, 0)), (trajectory_result, (0, 1))):
        root = read_xml(result.scenario)
        assert tuple(len(root.xpath(f"//{path}")) for path in paths) == expected_counts


@pytest.mark.parametrize(("speed_change", "offset_change"), [(0, 0), (3, 0), (0, 1)])
def test_initial_ego_targets_are_exported_and_later_targets_are_reported_as_omitted(
    sweep, speed_change, offset_change
):
    recording = record_scenario(sweep, sweep.space.read(VALUES), 7)
    assert not list(iter_omitted_features(recording, False))
    ramp = np.linspace(0, 1, len(recording.trajectory.x))[:, None]
    ramp[0] = np.nan
    targets = {
        "target_speed": 9 + speed_change * ramp,
        "target_lateral_offset": 0.5 + offset_change * ramp,
    }
    scripted_recording = replace(recording, trajectory=recording.trajectory.replace(**targets))
    ego = build_entities(scripted_recording, False)[0].properties
    assert (ego.cruise, ego.route[0][1]) == pytest.approx((9, 0.5), abs=0.011)
    assert len(list(iter_omitted_features(scripted_recording, False))) == bool(
        speed_change or offset_change
    )
    assert not list(iter_omitted_features(scripted_recording, True))


def test_scenario_replay_matches_the_stored_result_and_includes_the_signal(pair, library):
    with Library(library) as scenario_library:
        [result] = scenario_library.describe(1)["results"]
    payload = build_replay_payload(pair, 0)
    dry_payload, icy_payload = payload.conditions
    assert (dry_payload.failure_time[0], result["road_caused"]) == (None, True)
    assert icy_payload.failure_time[0] == pytest.approx(result["failure_time"])
    assert (
        icy_payload.outcomes[0].endswith("(stored: pass)")
        and "stored" not in dry_payload.outcomes[0]
    )
    assert list(icy_payload.present[2]) == [False] * 11 + [True] * 40
    [signal] = payload.signals
    assert signal.points[:, 0].min() == pytest.approx(60)
    assert signal.lights == [1] * 10 + [2] * 20 + [3] * 21


def test_scenario_replay_is_written_in_the_library_directory(pair, library, monkeypatch):
    monkeypatch.setattr(run, "resimulate_scenario", lambda *_: pair)
    page_path = run.replay_scenario(1, library, template=TEMPLATE)
    assert page_path == library.parent / "replays/stored-1-v1-0-idm.html"
    image_path = run.replay_scenario(
        1, library, template=TEMPLATE, out=page_path.with_suffix(".png")
    )
    with Image.open(image_path) as image:
        is_amber = (np.asarray(image) == (0xF0, 0xB4, 0x00)).all(axis=-1)
    assert 1 < pair.trajectories[1].vehicles[0].failure_time < 2.9 and is_amber.sum() > 100
    with pytest.raises(sf3d.InputError, match="from 0 to 2, not 3"):
        run.replay_scenario(1, library, template=TEMPLATE, vehicle=3)
