"""Tests of the goal task on a road along x, with lanes at y = ±2 and edges at y = ±4."""

import jax
import numpy as np
import pytest

import sf3d_jax as sf3d
from helpers.synthetic_maps import build_lane, build_source, build_track, sample_line
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator

pytestmark = pytest.mark.usefixtures("disable_xla_optimizations")

ROAD = [
    build_lane("east", sample_line((-100, -2, 0), (100, -2, 0)), 4),
    build_lane("west", sample_line((100, 2, 0), (-100, 2, 0)), 4),
]
TRACKS = [
    build_track("arriving", (-90, -2, 0), (13, 0), 2, ego=True),
    build_track("follower", (0, -2, 0), (10, 0), 8),
    build_track("leader", (15.1, -2, 0), (2, 0), 20),
    build_track("veering", (30, 2, 0), (-10, 0), 8),
    build_track("pedestrian", (3, -7, 0), (0, -1), 8, "pedestrian"),
]
ARRIVING_CAR, FOLLOWER, LEADER, VEERING_CAR, PEDESTRIAN = range(5)
DT = 0.2  # s


@pytest.fixture(scope="module")
def scene_file(tmp_path_factory):
    scene_file = tmp_path_factory.mktemp("scenes") / "road.npz"
    sf3d.save_source(build_source(ROAD, TRACKS), scene_file)
    return scene_file


@pytest.fixture(scope="module")
def recipe(scene_file):
    """Return a recipe with the bicycle model, which holds its speed exactly."""
    return sf3d.load_recipe(
        "goal", maps={"files": scene_file, "casts": 1}, vehicle={"model": "bicycle"}
    )


@pytest.fixture(scope="module")
def env(recipe):
    return recipe.environment()


@pytest.fixture(scope="module")
def rollout(env):
    """Return states and time steps, `[step, vehicle]`. Step 0 resets; step n ends at n * DT."""
    actions = np.zeros((5, 2))
    actions[VEERING_CAR, 1] = -0.05

    def step_environment(state, _):
        state, time_step = env.step(state, actions)
        return state, (state.episode.state, time_step)

    # Start from a terminated world, so that one compiled program both resets and steps.
    shapes = jax.eval_shape(env.reset, jax.random.key(0))[0].replace(key=None)
    zero_state = jax.tree.map(
        lambda leaf: np.zeros(leaf.shape, leaf.dtype),
        shapes.replace(world_sample=shapes.world_sample.replace(key=None)),
    )
    key = jax.random.key(0)
    terminal_state = zero_state.replace(
        needs_reset=np.True_, key=key, world_sample=zero_state.world_sample.replace(key=key)
    )
    return jax.device_get(
        jax.jit(lambda: jax.lax.scan(step_environment, terminal_state, length=14)[1])()
    )


def test_observations_are_in_the_vehicle_frame(env, rollout):
    def get_inputs(vehicle, *names):
        return [rollout[1].observation[0, vehicle, env.inputs.names.index(name)] for name in names]

    tolerance = {"atol": 1e-3}
    np.testing.assert_allclose(
        get_inputs(ARRIVING_CAR, "goal_x", "goal_y"), [26 / 30, 0], **tolerance
    )
    np.testing.assert_allclose(
        get_inputs(VEERING_CAR, "goal_distance", "goal_cos"), [1, 1], **tolerance
    )
    # Neighbor 0 is the pedestrian. Neighbor 1 is the leader, with a 10.5 m gap and 8 m/s slower.
    leader_inputs = get_inputs(
        FOLLOWER, *(f"neighbour1.{name}" for name in ("x", "cos", "vx", "urgency"))
    )
    np.testing.assert_allclose(
        leader_inputs, [15.1 / 15, 1, -1, 3 / (1 + 10.5 / 8) - 3 / 11], **tolerance
    )
    assert get_inputs(FOLLOWER, "neighbour0.length") == pytest.approx([(0.5 - 4.6) / 10])
    assert get_inputs(FOLLOWER, "neighbour2.cos", "neighbour3.seen") == pytest.approx([-1, 0])
    assert get_inputs(ARRIVING_CAR, "neighbour0.seen") == [0]
    for vehicle in (FOLLOWER, VEERING_CAR):
        edge, y, cos = (
            get_inputs(vehicle, *(f"point{slot}.{name}" for slot in range(32)))
            for name in ("edge", "y", "cos")
        )
        observed_lines = set(
            zip(edge, np.round(np.multiply(y, 5), 2), np.round(cos, 2), strict=True)
        )
        assert observed_lines == {(1, -2, 1), (-1, 0, 1), (-1, 4, -1), (1, 6, -1)}


def test_each_agent_terminates_once_and_is_removed_before_the_auto_reset(rollout):
    state, time_step = rollout
    # 23 m at 13 m/s take 1.77 s, and 10.5 m at 8 m/s take 1.31 s.
    end_steps = time_step.terminated.argmax(axis=0)
    assert end_steps[:3].tolist() == [9, 7, 7]
    assert time_step.terminated.sum(axis=0).tolist() == [1, 1, 1, 1, 0]
    expected_failures = [
        sf3d.Failure[name] for name in ("NONE", "COLLISION", "COLLISION", "OFF_ROAD")
    ]
    assert time_step.failure.max(axis=0)[:4].tolist() == expected_failures
    assert not state.present[end_steps[:4], range(4)].any() and not time_step.truncated.any()
    final_y = state.motion.position.y[end_steps[VEERING_CAR], VEERING_CAR]
    assert final_y + 1.85 / 2 == pytest.approx(4, abs=0.05)
    assert not time_step.active[:, PEDESTRIAN].any() and not time_step.reward[:, PEDESTRIAN].any()
    assert time_step.active[end_steps.max() + 1, :4].all() and state.tick[end_steps.max() + 1] == 0


def test_reward_terms_match_closed_form_values(rollout):
    state, time_step = rollout

    def get_reward_terms(step, vehicle):
        terms = {name: values[step, vehicle] for name, values in time_step.terms.items()}
        return {name: value for name, value in terms.items() if abs(value) > 1e-5}

    def build_expected_terms(speed, **extra_terms):
        terms = {"progress": 0.05 * speed * DT, "lane_keeping": 0.25 * DT}
        return pytest.approx(terms | extra_terms, abs=1e-4)

    assert get_reward_terms(1, ARRIVING_CAR) == build_expected_terms(13, speeding=-0.2 * DT)
    assert get_reward_terms(1, LEADER) == build_expected_terms(2, idle=-0.3 * DT)
    assert get_reward_terms(1, FOLLOWER) == build_expected_terms(
        10, vehicle_ttc=-0.4 * DT / (10.5 / 8 - DT)
    )
    assert get_reward_terms(5, FOLLOWER) == build_expected_terms(10, vehicle_ttc=-0.4 * DT * 3.5)
    reward_sums = {
        name: values.sum(axis=0)[:4].tolist() for name, values in time_step.terms.items()
    }
    assert [reward_sums[name] for name in ("goal", "collision", "road_edge", "crash")] == [
        [2, 0, 0, 0],
        [0, -3, -3, 0],
        [0, 0, 0, -3],
        [0, 0, 0, 0],
    ]
    motion = jax.tree.map(lambda field: field[10, ..., VEERING_CAR], state.motion)
    forward = motion.attitude.to_frame().forward
    y = motion.position.y
    lane_keeping = np.exp(-(((y - 2) / 1.75) ** 2)) * (0.2 - 0.8 * forward.x)
    terms = get_reward_terms(10, VEERING_CAR)
    assert terms["lane_keeping"] == pytest.approx(0.25 * DT * lane_keeping, rel=1e-3)
    assert terms["edge_ttc"] == pytest.approx(-0.05 * DT * 10 * forward.y / (4 - y), rel=1e-3)


@pytest.mark.slow
def test_shipped_policy_reaches_most_goals_on_held_out_maps():
    pool = sf3d.Pool.of(sf3d.procedural_maps("test", 5), casts=10)
    trial = sf3d.drive_to_goals(sf3d.load_policy("goal-s0"), pool)
    assert trial.agents.sum() > 140 and trial.outcome.passed[trial.agents].mean() >= 0.8


def test_evaluating_a_goal_policy_requires_a_map_with_road_points(scene_file):
    settings = {"controllers": "goal-s0", "conditions": "mu0.5", "worlds": 1}
    assert PairedEvaluator.from_settings(None, settings | {"scene": scene_file}).job_count == 2
    with pytest.raises(sf3d.InputError, match="requires a map with road points"):
        PairedEvaluator.from_settings(None, settings)
