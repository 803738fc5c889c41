"""Tests of the paired evaluator on the full lane-closure task."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import sf3d_jax as sf3d
from sf3d_jax.tasks.config.evaluation import load_config
from sf3d_jax.workflows.evaluate.evaluator import PairedEvaluator

ICE_CONDITION = "mu0.05"  # collisions at this friction amplify a last-bit difference to meters


@pytest.fixture(scope="module")
def results():
    return sf3d.evaluate(conditions=["mu1", "mu0.08", ICE_CONDITION, "grade-8"], worlds=48)


def select_rows(results, condition, seeds=None):
    table = results.vehicles.filter(pc.field("condition") == condition)
    return table if seeds is None else table.filter(pc.field("scene_seed").isin(list(seeds)))


def test_idm_passes_on_the_reference_road_and_degrades_on_ice(results):
    assert results.cell("reference").passage >= 0.68
    assert results.cell("mu0.08").delta_high < -0.02
    assert results.cell(ICE_CONDITION).failures["collision"] > 0.05
    assert results.cell("grade-8").mean_speed > results.cell("reference").mean_speed
    assert [cell.min_mu for cell in results.cells] == [1, 1, 0.08, 0.05, 1]


def test_null_intervention_is_bit_identical_to_the_reference(results):
    null_rows, reference_rows = (
        select_rows(results, name).drop_columns("condition") for name in ("mu1", "reference")
    )
    assert null_rows.equals(reference_rows)
    cell = results.cell("mu1")
    assert (cell.delta, cell.delta_low, cell.delta_high) == (0, 0, 0)


def test_every_vehicle_has_one_row_and_one_outcome(results):
    table = results.vehicles.to_pydict()
    row_keys = set(zip(table["condition"], table["scene_seed"], table["vehicle"], strict=True))
    assert len(row_keys) == 5 * 48 * 12
    for has_passed, is_censored, failure, passage_time in zip(
        table["passed"], table["censored"], table["failure"], table["passage_time"], strict=True
    ):
        assert is_censored == (not has_passed and failure is None)
        assert has_passed == (passage_time is not None)
    for cell in results.cells:
        failure_rate = sum(cell.failures_before_passing.values())
        assert cell.passage + cell.censored + failure_rate == pytest.approx(1)
        assert cell.delta == pytest.approx(cell.passage - results.cells[0].passage)


@pytest.mark.parametrize(
    "settings",
    [
        {"conditions": [ICE_CONDITION], "seed": 100_007, "worlds": 1},
        {"conditions": ["grade+4_mu0.1", "mu0", ICE_CONDITION], "seed": 100_003, "worlds": 29},
        pytest.param(
            {
                "conditions": ["spots", ICE_CONDITION],
                "custom_conditions": {
                    "spots": {
                        "patches": [
                            {"shape": "disc", "station": 9 * i, "radius": 3, "mu": 0.1}
                            for i in range(11)
                        ]
                    }
                },
                "seed": 100_001,
                "worlds": 43,
            },
            marks=pytest.mark.slow,
        ),
    ],
)
def test_rows_of_a_world_are_independent_of_its_batch(results, settings):
    subset_results = sf3d.evaluate(**settings)
    seeds = range(settings["seed"], settings["seed"] + settings["worlds"])
    for condition in ("reference", ICE_CONDITION):
        assert select_rows(subset_results, condition).equals(select_rows(results, condition, seeds))


@pytest.mark.slow
def test_a_rotated_and_shifted_scene_gives_the_same_outcomes(results):
    transformed_rows = sf3d.evaluate(
        conditions="reference", worlds=48, road={"heading": 2.2, "origin": [-700, 450]}
    ).vehicles
    original_rows = select_rows(results, "reference")
    discrete_columns = ["passed", "censored", "strict_success", "failure"]
    assert transformed_rows.select(discrete_columns).equals(original_rows.select(discrete_columns))
    np.testing.assert_allclose(
        transformed_rows["passage_time"], original_rows["passage_time"], atol=0.02
    )
    np.testing.assert_allclose(transformed_rows["min_ttc"], original_rows["min_ttc"], atol=0.1)
    positions = transformed_rows["final_x"].to_numpy() + 1j * transformed_rows["final_y"].to_numpy()
    restored_positions = (positions - (-700 + 450j)) * np.exp(-2.2j)
    expected_positions = [original_rows["final_x"], original_rows["final_y"]]
    np.testing.assert_allclose(
        [restored_positions.real, restored_positions.imag], expected_positions, atol=0.1
    )


@pytest.mark.slow
def test_idm_passes_a_curved_closure_and_has_a_lower_success_rate_on_curved_ice(results):
    curved_results = sf3d.evaluate(conditions="mu0.08", worlds=48, road={"curve": {"radius": -200}})
    assert curved_results.cell("reference").strict_success == 1
    assert pc.max(select_rows(curved_results, "reference")["final_y"]).as_py() < -100
    assert curved_results.cell("mu0.08").passage < results.cell("mu0.08").passage


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.slow
def test_a_large_world_runs_on_neighbor_lists():
    large_results = sf3d.evaluate(
        conditions="reference", worlds=2, duration=30, traffic={"vehicles": 72}
    )
    assert large_results.cells[0].failures == dict.fromkeys(large_results.cells[0].failures, 0)
    assert large_results.cells[0].passage > 4 / 72


def test_a_pair_whose_scenes_differ_is_rejected_with_the_difference():
    evaluator = PairedEvaluator(load_config(conditions="mu0.5", worlds=2, duration=0.1))
    [shard] = evaluator.run_jobs(range(4), lambda completed_count, total_count: None)
    assert evaluator.aggregate_results([shard]).cells[1].delta == 0
    assert len(set(shard["scene"].to_pylist())) == len(set(shard["initial_state"].to_pylist())) == 2
    altered_digests = pa.array([*shard["scene"].to_pylist()[:36], *["0" * 16] * 12])
    with pytest.raises(
        sf3d.InputError, match=r"idm on mu0.5 is not a matched pair .* differ in scene$"
    ):
        evaluator.aggregate_results(
            [shard.set_column(shard.schema.get_field_index("scene"), "scene", altered_digests)]
        )


def test_vehicles_that_overlap_only_in_the_sampled_scene_are_rejected():
    with pytest.raises(
        sf3d.InputError, match=r"vehicles \d+ and \d+ overlap at the start of world 100000"
    ):
        sf3d.evaluate(road={"curve": {"radius": 200, "start": -100}}, traffic={"gap": 0.001})
