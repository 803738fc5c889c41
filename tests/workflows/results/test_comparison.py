"""Tests of `Comparison` on results with synthetic outcomes, whose expected estimates are known."""

import dataclasses
import json
import shutil
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

import sf3d_jax as sf3d
from sf3d_jax.metrics import statistics
from sf3d_jax.metrics.statistics import estimate_statistics
from sf3d_jax.workflows.report.contents import build_report_contents
from sf3d_jax.workflows.report.summary_tables import define_summary_table, select_default_pairs
from sf3d_jax.workflows.results.metrics import define_gate_speed_change

SEEDED_CONTROLLERS = [f"{family}-s{seed}" for family in "ab" for seed in range(3)]
CONDITIONS = ["reference", "mu0.2", "grade-4", "grade-4_mu0.2"]
SHAPE = (len(SEEDED_CONTROLLERS) + 1, len(CONDITIONS), 43, 12)
RNG = np.random.default_rng(0)
PASSED_MASK = RNG.random(SHAPE) < RNG.random((1, 1, 43, 1)) * RNG.uniform(
    0.5, 1, (*SHAPE[:2], 1, 1)
)


def run_short_evaluation(**settings):
    return sf3d.evaluate(**{"conditions": CONDITIONS, "worlds": 43, "duration": 0.1} | settings)


@pytest.fixture(scope="module")
def results():
    return run_short_evaluation(
        controllers=dict.fromkeys([*SEEDED_CONTROLLERS, "single"], sf3d.IDM())
    )


def compare_with_columns(results, **columns):
    rows = results.vehicles
    for name, values in columns.items():
        column = (
            values if isinstance(values, pa.Array) else pa.array(values.ravel(), from_pandas=True)
        )
        rows = rows.set_column(rows.column_names.index(name), name, column)
    return sf3d.compare(dataclasses.replace(results, vehicles=rows))


@pytest.fixture(scope="module")
def comparison(results):
    return compare_with_columns(results, passed=PASSED_MASK)


def assert_matches_scipy(estimate, samples):
    """Compare `estimate` with SciPy's intervals for `samples`, `[training seed, world]`."""
    world_means, seed_means = samples.mean(0), samples.mean(1)
    expected = stats.bootstrap(
        (world_means,), np.mean, method="percentile", rng=0
    ).confidence_interval
    assert estimate.value == pytest.approx(world_means.mean())
    interval_width = expected.high - expected.low
    assert (estimate.low, estimate.high) == pytest.approx(
        tuple(expected), abs=0.06 * interval_width
    )
    if len(seed_means) > 1:
        seed_interval = stats.ttest_1samp(seed_means, 0).confidence_interval()
        assert (estimate.seed_low, estimate.seed_high) == pytest.approx(tuple(seed_interval))
    assert estimate.seeds == (pytest.approx(tuple(seed_means)) if len(seed_means) > 1 else ())


def test_levels_changes_contrasts_and_interactions_pair_worlds_and_seeds(comparison):
    assert list(comparison.controller_groups) == ["a", "b", "single"]
    passage_rates = PASSED_MASK.mean(-1)
    a_rates, b_rates, single_rates = np.split(passage_rates, [3, 6])
    change = passage_rates - passage_rates[:, :1]
    assert_matches_scipy(comparison.level("a", "mu0.2"), a_rates[:, 1])
    assert_matches_scipy(
        comparison.level("b-s1", "mu0.2", "passage_closing"), PASSED_MASK[4:5, 1, :, 7:].mean(-1)
    )
    assert_matches_scipy(comparison.change("b", ["mu0.2", "grade-4"]), change[3:6, 1:3].mean(1))
    assert_matches_scipy(comparison.contrast("a", "b", "mu0.2"), (a_rates - b_rates)[:, 1])
    assert_matches_scipy(
        comparison.contrast("single", "a", "grade-4"), (single_rates - a_rates)[:, 2]
    )
    contrast = comparison.contrast("a", "b", "mu0.2", relative_to_reference=True)
    assert_matches_scipy(contrast, (change[:3] - change[3:6])[:, 1])
    assert_matches_scipy(
        comparison.interaction("a", "grade-4_mu0.2"),
        a_rates[:, 3] - a_rates[:, 1] - a_rates[:, 2] + a_rates[:, 0],
    )
    assert (
        comparison.contrast("single", "single", "mu0.2").high
        == comparison.change("a", "reference").low
        == 0
    )


def test_the_most_changed_worlds_are_the_largest_and_differ_in_seed_and_condition(comparison):
    change = (PASSED_MASK[:3].sum(-1) - PASSED_MASK[:3, :1].sum(-1))[:, 1:]
    worlds = comparison.find_most_changed_worlds("a", 5)
    assert len({world.seed for world in worlds}) == 3
    assert len({world.cell_rows.condition for world in worlds}) == 3
    assert abs(worlds[0].pass_count_delta) == abs(change).max()
    for world in worlds:
        cell_index = (
            SEEDED_CONTROLLERS.index(world.cell_rows.controller),
            CONDITIONS.index(world.cell_rows.condition) - 1,
        )
        assert change[cell_index][world.seed - 100_000] == world.pass_count_delta


def test_family_estimate_skips_a_seed_for_which_the_metric_is_undefined(results):
    passage_times = np.broadcast_to(np.reshape([np.nan, 20, 30, 1, 1, 1, 1], (-1, 1, 1, 1)), SHAPE)
    estimate = compare_with_columns(results, passage_time=passage_times).level(
        "a", "mu0.2", "mean_passage_time"
    )
    assert (estimate.value, estimate.low, estimate.seeds) == (25, 25, (20, 30))


def test_seeds_with_different_conditions_are_not_grouped_and_keep_all_conditions(results):
    comparison = sf3d.compare(
        results, run_short_evaluation(controllers={"a-s3": sf3d.IDM()}, conditions=CONDITIONS[:3])
    )
    assert list(comparison.controller_groups) == ["a-s0", "a-s1", "a-s2", "a-s3", "b", "single"]
    assert comparison.get_common_conditions("a-s0") == CONDITIONS
    assert "seeds of a differ" in comparison.notes[0]


def test_summary_table_includes_the_condition_with_the_largest_loss():
    conditions = ["mu0.35", "mu0.3", "mu0.25", "mu0.2", "mu0.15", "grade+2", "grade-2"]
    passed_mask = np.ones((8, 9, 12), bool)
    passed_mask[5, :, :6] = passed_mask[7, :, :3] = False
    table = define_summary_table(
        compare_with_columns(
            run_short_evaluation(conditions=conditions, worlds=9), passed=passed_mask
        )
    )
    table = table.resolve_statistics(estimate_statistics(table.iter_statistics()))
    cells_by_title = {
        column.title: lines[0]
        for column, lines in zip(table.columns, *table.format_cells(), strict=True)
    }
    expected = {"mu0.35": "+0.000", "mu0.15": "-0.500", "Worst grade": "-0.250", "Which": "grade-2"}
    assert expected.items() <= cells_by_title.items()


def test_a_report_resamples_once_for_all_tables_and_figures(monkeypatch):
    comparison = compare_with_columns(run_short_evaluation(), passed=PASSED_MASK[0])
    resample_sums = Mock(wraps=statistics.resample_sums)
    monkeypatch.setattr(statistics, "resample_sums", resample_sums)
    contents = build_report_contents(comparison, formats=())
    assert resample_sums.call_count == 1
    assert contents.summary_table.rows[0][2] == comparison.change("idm", "mu0.2")


def test_speed_change_is_paired_by_vehicle(results):
    speeds = np.broadcast_to(np.arange(12.0)[:, None], (*SHAPE, 11)).copy()
    speeds[:, 1] -= 0.5
    # The fastest vehicles never cross the gate, which must not bias the change.
    speeds[:, 1, :, 6:] = np.nan
    flat_speeds = pa.array(speeds.ravel(), from_pandas=True)
    comparison = compare_with_columns(
        results, gate_speeds=pa.FixedSizeListArray.from_arrays(flat_speeds, 11)
    )
    metric = define_gate_speed_change(2)
    assert comparison.level("a", "mu0.2", metric).value == pytest.approx(-0.5)
    assert comparison.level("a", "mu0.2", metric.restrict_to_lane("closing")) is None


def test_the_hazard_counts_failures_before_passing_against_time_at_risk(results):
    vehicle_index = np.broadcast_to(np.arange(12), SHAPE)
    ones = np.ones(SHAPE)
    comparison = compare_with_columns(
        results,
        failure_time=np.where(vehicle_index < 7, 9.0, np.nan),
        passed=vehicle_index == 5,
        ended_at_risk=vehicle_index != 6,
        ended_exposed=vehicle_index < 3,
        ended_clear=(vehicle_index == 0) | (vehicle_index == 4),
        risk_time=ones * 10,
        exposed_time=ones,
        clear_time=ones * 8,
        clear_exposed_time=ones / 2,
    )
    assert comparison.hazard("a", CONDITIONS).ratio.value == pytest.approx((3 / 12) / (2 / 108))
    assert comparison.hazard("a", "mu0.2", clear_ttc_only=True).ratio.value == pytest.approx(
        (1 / 6) / (1 / 90)
    )


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda comparison: comparison.level("singel", "mu0.2"), "did you mean 'single'"),
        (lambda comparison: comparison.change("a", "mu0.25"), "did you mean 'mu0.2'"),
        (lambda comparison: comparison.change("a", "mu0.2", "pasage"), "did you mean 'passage'"),
        (lambda comparison: comparison.hazard("a", []), "at least one"),
        (lambda comparison: comparison.interaction("a", "mu0.2"), "a grade and a friction"),
    ],
)
def test_an_invalid_name_is_rejected_with_a_hint(comparison, query, message):
    with pytest.raises(sf3d.InputError, match=message):
        query(comparison)


def test_family_name_does_not_shadow_a_controller_with_the_same_name():
    names = ["x-s0", "x", "x-s1", "y-s7", "x-s0+blind", "x-s1+blind"]
    comparison = sf3d.compare(run_short_evaluation(controllers=dict.fromkeys(names, sf3d.IDM())))
    assert list(comparison.controller_groups) == ["x-s*", "x", "y-s7", "x+blind"]
    assert select_default_pairs(comparison)[-2:] == [("x-s0+blind", "x-s0"), ("x-s1+blind", "x-s1")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 5}, "seeds, scene, initial_state (seed is 100000 and 5)"),
        ({"worlds": 44}, "(worlds is 43 and 44)"),
        ({"protocol": "paper"}, "differ in task (protocol is independent and paper)"),
        ({"controllers": {"single": sf3d.IDM(desired_speed=9.0)}}, "in the controller 'single'"),
    ],
)
def test_results_that_do_not_match_are_rejected_with_the_difference(results, settings, message):
    with pytest.raises(
        sf3d.InputError, match="results 1 and results 2 cannot be paired"
    ) as error_info:
        sf3d.compare(results, run_short_evaluation(**settings))
    assert message in str(error_info.value)


def test_mismatched_terrain_source_digest_or_manifest_is_rejected(tmp_path):
    first_results, second_results = (
        run_short_evaluation(
            conditions=["ice"],
            custom_conditions={"ice": {"mu": mu}},
            worlds=64,
            out=tmp_path / f"{mu}",
        )
        for mu in (0.1, 0.2)
    )
    with pytest.raises(sf3d.InputError, match=r"differ in the terrain of 'ice'$"):
        sf3d.compare(first_results, second_results)

    def copy_with_edited_manifest(section, **changes):
        shutil.copytree(first_results.folder, tmp_path / section)
        manifest = first_results.manifest | {section: first_results.manifest[section] | changes}
        (tmp_path / section / "manifest.json").write_text(json.dumps(manifest))
        return tmp_path / section

    with pytest.raises(sf3d.InputError, match="differ in the simulator's code"):
        sf3d.compare(first_results, copy_with_edited_manifest("run", source_digest="0"))
    with pytest.raises(sf3d.InputError, match="manifest does not describe its rows"):
        sf3d.compare(copy_with_edited_manifest("config", worlds=32))


def test_matching_results_with_different_conditions_can_be_compared(results):
    comparison = sf3d.compare(
        results, run_short_evaluation(controllers="idm", conditions=["mu0.2", "mu0.5"])
    )
    assert comparison.get_common_conditions("idm", "a") == ["reference", "mu0.2"]
    assert comparison.contrast("idm", "single", "mu0.2", "mean_speed").value == 0
