"""Tests of adversary training, the risk predictor and the escape search."""

import math
from copy import copy
from unittest import mock

import jax
import numpy as np
import pytest

import sf3d_jax as sf3d
from sf3d_jax.learn.environment import TimeStep
from sf3d_jax.learn.ppo import LearnerState, TrainState
from sf3d_jax.learn.transitions import Transition
from sf3d_jax.tasks.scenarios.registry import TEMPLATES
from sf3d_jax.workflows.adversary.checkpointing import CHECKPOINT_FILE, train_with_checkpoints
from sf3d_jax.workflows.adversary.curriculum import FEASIBILITY_THRESHOLDS, CurriculumConfig
from sf3d_jax.workflows.adversary.risk_predictor import (
    RISK_DISCOUNT,
    RiskPredictor,
    RiskTransitions,
    predict_risk,
)
from sf3d_jax.workflows.adversary.run import select_top_k_per_group
from sf3d_jax.workflows.adversary.start_sampling import check_starts, sample_starts
from sf3d_jax.workflows.adversary.training import build_scenario_values
from sf3d_jax.workflows.library.library import Library

# The ego has no perception range, and collides only if the leader decelerates for long enough.
PARAMETERS = {
    "speed": 12,
    "gap": [2, 3],
    "friction": 1,
    "grade": 0,
    "water": 0,
    "others": "kinematic",
    "sight": 0,
}
SETTINGS = {"budget": 3000, "starts": 8, "keep": 2, "cycles": 2}


def test_feasibility_thresholds_match_the_published_values():
    assert FEASIBILITY_THRESHOLDS == (0, 0.02, 0.05, 0.09, 0.14, 0.2, 0.27, 0.35)


def test_top_k_selection_returns_the_highest_scores_per_group():
    selected_indices = select_top_k_per_group(
        np.array([1, 0, 1, 1, 0, 2]), np.array([5, 1, 7, 6, 2, 0]), 2
    )
    assert selected_indices.tolist() == [4, 1, 2, 3, 5]


def test_road_variants_differ_only_in_the_road_and_satisfy_the_constraints():
    space = TEMPLATES["cut-in"].space.with_overrides({}, ["friction > 0.9 or speed < 20"])
    starts = sample_starts(space, 16, 8, 0)
    assert (space.compute_violation(starts) == 0).all()
    assert (np.ptp(starts["gap"].reshape(16, 8), axis=1) == 0).all()
    assert len(set(starts["friction"])) > 120


def test_the_predictor_learns_the_discounted_crash_probability():
    # At zero proximity, speed 1 leads to speed 2 and then to a crash. Speed -1 ends without one.
    inputs = np.zeros((2, 8, 6, 3), np.float32)
    inputs[:, :, 2] = np.array([[1, 2, -1], [2, 3, -1]])[:, None]
    has_crashed = np.tile([False, True, False], (8, 1))
    transitions = RiskTransitions(
        *inputs, has_crashed, has_crashed | [False, False, True], has_crashed | True
    )
    train_predictor = jax.jit(
        lambda predictor: jax.lax.fori_loop(
            0, 400, lambda _, predictor: predictor.update_parameters(transitions), predictor
        )
    )
    predictor = train_predictor(RiskPredictor.init(jax.random.key(0)))
    np.testing.assert_allclose(
        predict_risk(predictor.target_parameters, inputs[0, 0].T), [RISK_DISCOUNT, 1, 0], atol=0.03
    )


def test_ppo_uses_the_feasibility_advantage_only_on_shielded_steps():
    # One episode of four steps. With a discount of 0.5 its returns are 1, 2, 4, 8 and 4, 2, 2, 0.
    risk, feasibility, objectives, is_last = np.array(
        [[0, 0, 0, 8], [3, 1, 2, 0], [1, 0, 0, 1], [0, 0, 0, 1]]
    ).reshape(4, 4, 1, 1)
    result = TimeStep(
        None, risk, {}, is_last == 1, None, None, None, (risk, feasibility), objectives
    )
    transitions = Transition(np.zeros((4, 1, 1, 1)), None, is_last >= 0, None, None, result)
    ppo = sf3d.PPO(None, discount=0.5, trace_decay=1.0, critic_widths=(2,), objective_count=2)

    @jax.jit
    def compute_batch():
        # The initial critic outputs 0 for zero inputs.
        critic = ppo.networks["critic"].initialize_parameters(1, jax.random.key(0))
        state = TrainState(LearnerState({"critic": critic}, {}, None, None), None, None)
        return ppo._build_batch(state, transitions, transitions.observation[0], lambda tree: tree)[
            0
        ]

    batch = compute_batch()
    np.testing.assert_allclose(np.squeeze(batch.value_targets), [[1, 2, 4, 8], [4, 2, 2, 0]])
    # Standardized over all four steps: means 3.75 and 2, variances 7.1875 and 2.
    expected = np.array([4 - 2, 2 - 3.75, 4 - 3.75, 0 - 2]) / np.sqrt([2, 7.1875, 7.1875, 2])
    np.testing.assert_allclose(batch.advantage.ravel(), expected, rtol=1e-5)


@pytest.fixture(scope="module")
def training_run(tmp_path_factory):
    """Return the result and the trainer, which tests reuse to avoid retracing."""
    directory = tmp_path_factory.mktemp("adversary")
    config = {"template": "following", "parameters": PARAMETERS, "duration": 4.0}
    with mock.patch(
        "sf3d_jax.workflows.adversary.run.train_with_checkpoints", wraps=train_with_checkpoints
    ) as spy:
        crashes = sf3d.find_avoidable(
            config, library=directory / "a.duckdb", out=directory / "out", **SETTINGS
        )
    return crashes, spy.call_args.args[0]


@pytest.fixture
def crashes(training_run):
    return training_run[0]


@pytest.fixture
def trainer(training_run):
    return training_run[1]


@pytest.mark.slow
def test_explicit_others_parameter_overrides_the_default(crashes):
    assert {row["others"] for row in crashes.scenarios["parameters"].to_pylist()} == {"kinematic"}


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"speed_difference": -20}, "is stationary"), ({"adversary": "off"}, "must be on")],
)
@pytest.mark.slow
def test_stationary_or_disabled_adversary_is_rejected(crashes, parameters, message):
    with pytest.raises(sf3d.InputError, match=message):
        check_starts(crashes.sweep, crashes.sweep.space.read(parameters), np.zeros(1, int))


@pytest.mark.slow
def test_without_thresholds_every_level_uses_the_final_weights(trainer):
    baseline = copy(trainer)
    learner = trainer.initial_state.ppo_state.learner
    baseline.curriculum = CurriculumConfig(method="adversary")
    level_learners = tuple(learner.replace(weights={"actor": level}) for level in range(8))
    for candidate, expected in ((trainer, [*range(8)]), (baseline, [7] * 8)):
        policies = candidate.build_adversary(
            trainer.initial_state.replace(level_learners=level_learners)
        ).policies
        assert [policy.weights for policy in policies] == expected


@pytest.mark.slow
def test_crash_rate_increases_and_episodes_replay_with_the_same_crash_tick(crashes):
    records = crashes.adversary.episode_records
    has_crashed = records.crash_tick >= 0
    assert len(has_crashed) == 3000
    assert has_crashed[600:900].mean() > has_crashed[:200].mean() + 0.2
    starts = sample_starts(crashes.sweep.space, 8, 1, 0)
    replay_metrics = crashes.sweep.run(
        build_scenario_values(records, starts, crashes.adversary.environment.choices),
        records.start_index,
    )
    assert (abs(replay_metrics.failure_tick - records.crash_tick)[200:] <= 1).mean() > 0.99


@pytest.mark.slow
def test_shield_selects_feasibility_if_either_score_is_below_the_threshold(trainer):
    @jax.jit
    def get_objective_indices(state, previous_scores, threshold):
        environment = trainer.environment.replace(
            reward_weights=CurriculumConfig()
            .get_reward_weights(7)
            .replace(feasibility_threshold=threshold)
        )
        state = state.replace(
            world_sample=state.world_sample.replace(
                feasibility_scores=0 * state.world_sample.feasibility_scores + previous_scores
            )
        )
        return environment._build_time_step(state, state, state.active)[1].objective_index

    state = jax.tree.map(
        lambda leaf: leaf[..., :4], trainer.initial_state.ppo_state.runner.env_state
    )
    scores = np.asarray(state.world_sample.feasibility_scores[-1])
    previous_scores, threshold = scores + np.float32(
        [[1, -0.1, -0.3, 1], [-0.01, -0.2, -0.2, 0.01]]
    )
    assert get_objective_indices(state, previous_scores, threshold).tolist() == [[0, 0, 1, 1]]
    assert CurriculumConfig().get_reward_weights(7).feasibility_threshold == 0.35


@pytest.mark.slow
def test_a_stored_escape_is_a_child_of_its_crash_and_has_no_failure(crashes):
    path = crashes.folder.parent / "a.duckdb"
    assert len(crashes.escape_ids) == crashes.summary["avoidable"] * 16 > 0
    with Library(path) as library:
        escape = library.describe(crashes.escape_ids[0])
        crash = library.describe(escape["parent"])
    assert crash["parameters"].items() <= escape["parameters"].items()
    assert (crash["results"][0]["failure"], escape["results"][0]["failure"]) == ("collision", None)
    assert 1.4 <= crash["results"][0]["failure_time"] - escape["parameters"]["escape_at"] <= 1.5


@pytest.mark.slow
def test_escape_is_found_if_and_only_if_friction_is_sufficient(crashes):
    # The ego has no perception range and the leader is stationary. A swerve needs 1.85 m laterally.
    parameters = {
        "adversary": "off",
        "speed_difference": -20,
        "gap": 30,
        "sight": 0,
        "friction": [1, 1, 0.3, 0.1],
    }
    values = crashes.sweep.space.read(parameters)
    escape_search = crashes.escape_search
    lead_times = np.array([1.0, 0.4, 1.8, 1.5])
    crash_times = crashes.sweep.run(values).failure_tick / 60
    expected = [
        12 * lead_time > 12**2 / (2 * min(9.81 * mu, 8)) or 9.81 * mu * lead_time**2 / 2 > 1.85
        for lead_time, mu in zip(lead_times, parameters["friction"], strict=True)
    ]
    assert (
        escape_search.find_escapes(values, 0, crash_times, lead_times).is_found.tolist()
        == expected
        == [1, 0, 1, 0]
    )


@pytest.mark.slow
def test_interrupted_training_resumes_to_the_same_episodes(crashes, trainer, tmp_path):
    def raise_interrupt(episode_count, crash_count):
        if episode_count > 1500:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_with_checkpoints(trainer, tmp_path, raise_interrupt)
    episode_counts = [math.inf]
    records = train_with_checkpoints(
        trainer, tmp_path, lambda episode_count, crash_count: episode_counts.append(episode_count)
    ).episode_records
    assert min(episode_counts) > 900
    np.testing.assert_array_equal(records.actions, crashes.adversary.episode_records.actions)
    (tmp_path / CHECKPOINT_FILE).write_bytes(b"PK")
    with pytest.raises(sf3d.InputError, match="is corrupt"):
        train_with_checkpoints(trainer, tmp_path)


@pytest.mark.slow
def test_training_worlds_mix_adversarial_and_template_scenarios(crashes):
    scenarios = {"template": "following", "found": crashes.folder, "share": 0.25, "count": 100}
    worlds = sf3d.load_recipe("town", scenarios=scenarios).environment().worlds
    index, _ = worlds.draw(jax.random.split(jax.random.key(0), 4000))
    assert abs(worlds.parameter_values["adversary"][index].mean() - 0.25) < 0.03
    last_action = crashes.scenarios["parameters"][0]["go_009"].as_py()
    assert (
        worlds.parameter_values["go_009"][100]
        == worlds.parameter_values["go_020"][100]
        == last_action
    )
    with pytest.raises(sf3d.InputError, match=r"does not match scenarios\.template: parameter"):
        sf3d.load_recipe("town", scenarios={"found": crashes.folder}).environment()
