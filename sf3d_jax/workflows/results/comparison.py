"""Paired estimates from one or more results on the same worlds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sf3d_jax.core.config.base import suggest_name
from sf3d_jax.errors import InputError
from sf3d_jax.metrics.statistics import IntervalEstimate, Statistic
from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION, ConditionConfig
from sf3d_jax.workflows.results.controller_families import group_families
from sf3d_jax.workflows.results.hazard import (
    HazardAnalysis,
    define_hazard,
    estimate_hazard,
    sum_exposure,
)
from sf3d_jax.workflows.results.metrics import METRICS, CellRows, RatioMetric, iter_cell_rows
from sf3d_jax.workflows.results.results import Results, load_results
from sf3d_jax.workflows.results.validation import check_results_match
from sf3d_jax.workflows.results.weighted_sum import define_weighted_sum

ConditionNames = str | Sequence[str]  # multiple conditions are averaged
WeightedTerm = tuple[float, str, str]  # a weight, a controller or family, and a condition


@dataclass(frozen=True, eq=False)
class ChangedWorld:
    results: Results
    cell_rows: CellRows
    world_index: int  # within `cell_rows`
    seed: int
    pass_count_delta: int  # change in the number of tested vehicles that passed


def compare(*results: Results | str | Path) -> Comparison:
    """Pair evaluations of the same worlds.

    Args:
        *results: `Results` objects or result directories.

    Returns:
        A `Comparison` of all their controllers and conditions.

    Raises:
        InputError: If `results` is empty or their digests do not match.
    """
    if not results:
        raise InputError("at least one result directory is required")
    runs = [
        run_results if isinstance(run_results, Results) else load_results(run_results)
        for run_results in results
    ]
    check_results_match(runs)
    return Comparison(runs)


class Comparison:
    """Paired estimates, with 95% confidence intervals, from evaluations of the same worlds.

    Use `compare` to construct it. Controllers named `NAME-s0`, `NAME-s1` and so on are training
    seeds and form the family `NAME`. A family's estimate is the mean over the seeds for which the
    metric is defined. An unknown controller, condition or metric raises `InputError`.

    Each `define_` method returns the statistic of the method of the same name without estimating
    it, so that `estimate_statistics` can resample many statistics together.

    Args:
        runs: Results whose digests match.
    """

    def __init__(self, runs: Sequence[Results]) -> None:
        self.runs = runs
        self.config = runs[0].config
        self.condition_configs: dict[str, ConditionConfig] = {}
        self._cells: dict[str, dict[str, tuple[Results, CellRows]]] = {}
        for results in runs:
            config = results.config
            self.condition_configs |= config.condition_configs
            for cell_rows in iter_cell_rows(results.vehicles, config):
                condition_cells = self._cells.setdefault(cell_rows.controller, {})
                condition_cells.setdefault(cell_rows.condition, (results, cell_rows))
        # Members by training seed, for each family or single controller.
        self.controller_groups: dict[str, dict[str, str]] = {}
        self.notes: list[str] = []
        for name, members in group_families(self._cells).items():
            if len({frozenset(self._cells[member]) for member in members.values()}) == 1:
                self.controller_groups[name] = members
            else:
                self.controller_groups |= {member: {"": member} for member in members.values()}
                self.notes.append(
                    f"The seeds of {name} differ in their conditions and are reported separately."
                )
        self.has_families = len(self.controller_groups) < len(self._cells)
        self._passage_changes: dict[tuple[str, str], float] = {}

    def get_members(self, controller: str) -> dict[str, str]:
        """Return the controller names by training seed of the family or controller `controller`."""
        if controller not in self.controller_groups and controller not in self._cells:
            hint = suggest_name(
                controller, {**self.controller_groups, **self._cells}, "available controllers: {}"
            )
            raise InputError(f"unknown controller {controller!r}; {hint}")
        return self.controller_groups.get(controller, {"": controller})

    def get_common_conditions(self, *controllers: str) -> list[str]:
        """Return the conditions on which all `controllers` were evaluated."""
        cells = [
            self._cells[member]
            for name in controllers
            for member in self.get_members(name).values()
        ]
        return [
            name
            for name in self.condition_configs
            if all(name in condition_cells for condition_cells in cells)
        ]

    def level(
        self, controller: str, conditions: ConditionNames, measure: str | RatioMetric = "passage"
    ) -> IntervalEstimate | None:
        """Estimate the value of a metric.

        Args:
            controller: Controller or family name.
            conditions: Condition name, or several names to average over.
            measure: Metric name, a key of `METRICS`. The default is the success rate.

        Returns:
            The estimate in the metric's unit, or None if the metric applies to no vehicle.
        """
        return self.define_level(controller, conditions, measure).compute_estimate()

    def define_level(
        self, controller: str, conditions: ConditionNames, measure: str | RatioMetric = "passage"
    ) -> Statistic:
        """Return the statistic that `level` estimates for the same arguments."""
        return self._define_sum(_build_mean_terms(controller, conditions), measure, is_paired=False)

    def change(
        self, controller: str, conditions: ConditionNames, measure: str | RatioMetric = "passage"
    ) -> IntervalEstimate | None:
        """Estimate a metric under `conditions` minus its value under the reference condition.

        Args:
            controller: Controller or family name.
            conditions: Condition name, or several names to average over.
            measure: Metric name, a key of `METRICS`.

        Returns:
            The paired difference, or None if the metric applies to no vehicle.
        """
        return self.define_change(controller, conditions, measure).compute_estimate()

    def define_change(
        self, controller: str, conditions: ConditionNames, measure: str | RatioMetric = "passage"
    ) -> Statistic:
        """Return the statistic that `change` estimates for the same arguments."""
        return self._define_sum(_build_mean_terms(controller, conditions), measure, is_paired=True)

    def get_passage_change(self, controller: str, condition: str) -> float:
        """Return the cached success rate change of `controller` under `condition`."""
        key = controller, condition
        if key not in self._passage_changes:
            self._passage_changes[key] = self.define_change(*key).compute_value()
        return self._passage_changes[key]

    def contrast(
        self,
        controller: str,
        baseline: str,
        conditions: ConditionNames,
        measure: str | RatioMetric = "passage",
        relative_to_reference: bool = False,
    ) -> IntervalEstimate | None:
        """Estimate a metric for `controller` minus its value for `baseline`.

        Args:
            controller: Controller or family name.
            baseline: Name of the controller or family to subtract.
            conditions: Condition name, or several names to average over.
            measure: Metric name, a key of `METRICS`.
            relative_to_reference: Compare the changes from the reference condition.

        Returns:
            The paired difference, or None if the metric applies to no vehicle. Two families with
            the same training seeds are paired by seed and also get a seed interval.
        """
        statistic = self.define_contrast(
            controller, baseline, conditions, measure, relative_to_reference
        )
        return statistic.compute_estimate()

    def define_contrast(
        self,
        controller: str,
        baseline: str,
        conditions: ConditionNames,
        measure: str | RatioMetric = "passage",
        relative_to_reference: bool = False,
    ) -> Statistic:
        """Return the statistic that `contrast` estimates for the same arguments."""
        terms = _build_mean_terms(controller, conditions) + _build_mean_terms(
            baseline, conditions, -1
        )
        return self._define_sum(terms, measure, is_paired=relative_to_reference)

    def get_component_conditions(self, controller: str, condition: str) -> list[str]:
        """Return the grade-only and friction-only components of `condition`, if both were run."""
        config = self.condition_configs[condition]
        common_conditions = self.get_common_conditions(controller)
        has_other_settings = config != ConditionConfig(mu=config.mu, grade=config.grade)
        if has_other_settings or config.mu == 1 or not config.grade:
            return []
        names_by_config = {self.condition_configs[name]: name for name in common_conditions}
        components = [ConditionConfig(grade=config.grade), ConditionConfig(mu=config.mu)]
        if not set(components) <= names_by_config.keys():
            return []
        return [names_by_config[component] for component in components]

    def interaction(
        self, controller: str, condition: str, measure: str | RatioMetric = "passage"
    ) -> IntervalEstimate | None:
        """Estimate the change under `condition` minus its grade and friction main effects.

        Args:
            controller: Controller or family name.
            condition: Name of a condition that sets both a grade and a friction coefficient.
            measure: Metric name, a key of `METRICS`.

        Returns:
            The interaction effect, or None if the metric applies to no vehicle.

        Raises:
            InputError: If the grade-only or friction-only condition was not evaluated.
        """
        return self.define_interaction(controller, condition, measure).compute_estimate()

    def define_interaction(
        self, controller: str, condition: str, measure: str | RatioMetric = "passage"
    ) -> Statistic:
        """Return the statistic that `interaction` estimates for the same arguments."""
        self._get_cell_rows(next(iter(self.get_members(controller).values())), condition)
        if not (component_names := self.get_component_conditions(controller, condition)):
            raise InputError(
                f"{condition!r}: an interaction requires a condition with a grade and a friction, "
                "and results for the grade-only and friction-only conditions"
            )
        terms = [(1.0, controller, condition)]
        terms += [(-1.0, controller, name) for name in component_names]
        return self._define_sum(terms, measure, is_paired=True)

    def hazard(
        self, controller: str, conditions: ConditionNames, clear_ttc_only: bool = False
    ) -> HazardAnalysis[IntervalEstimate]:
        """Estimate the failure rate 1 to 2 s after excess braking demand, over the baseline rate.

        Args:
            controller: Controller or family name.
            conditions: Condition names. Each pair of training seed and condition is a stratum.
            clear_ttc_only: Count only the time at which the TTC had been at least 1.5 s.

        Returns:
            The hazard ratio, with the failure counts and times at risk (s) that it is based on.
        """
        return estimate_hazard(self.define_hazard(controller, conditions, clear_ttc_only))

    def define_hazard(
        self, controller: str, conditions: ConditionNames, clear_ttc_only: bool = False
    ) -> HazardAnalysis[Statistic]:
        """Return the statistic that `hazard` estimates for the same arguments."""
        strata = [
            sum_exposure(self._get_cell_rows(member, condition), clear_ttc_only)
            for member in self.get_members(controller).values()
            for _, _, condition in _build_mean_terms(controller, conditions)
        ]
        failure_counts, time_at_risk = (
            np.stack(arrays, axis=1) for arrays in zip(*strata, strict=True)
        )
        return define_hazard(failure_counts, time_at_risk)

    def find_most_changed_worlds(self, controller: str, count: int) -> list[ChangedWorld]:
        """Find the worlds whose number of passed vehicles differs most from the reference.

        Args:
            controller: Controller or family name.
            count: Maximum number of worlds.

        Returns:
            Worlds with distinct seeds and conditions, by decreasing absolute change.
        """
        compute_pass_totals = METRICS["passage"].compute_totals
        changed_worlds: list[ChangedWorld] = []
        cells = [
            cell
            for name in self.get_members(controller).values()
            for cell in self._cells[name].values()
        ]
        changes = np.array(
            [
                (compute_pass_totals(cell_rows) - compute_pass_totals(cell_rows.reference))[:, 0]
                for _, cell_rows in cells
            ]
        )
        while len(changed_worlds) < count and changes.any():
            flat_index = np.abs(changes).argmax()
            cell_index, world_index = map(int, np.unravel_index(flat_index, changes.shape))
            results, selected_rows = cells[cell_index]
            seed = self.config.seed + world_index
            change = int(changes[cell_index, world_index])
            changed_worlds.append(ChangedWorld(results, selected_rows, world_index, seed, change))
            changes[[cell_rows.condition == selected_rows.condition for _, cell_rows in cells]] = 0
            changes[:, world_index] = 0
        return changed_worlds

    def _get_cell_rows(self, member: str, condition: str) -> CellRows:
        if condition not in self._cells[member]:
            hint = suggest_name(condition, self._cells[member], "available conditions: {}")
            raise InputError(f"{member!r} has no condition {condition!r}; {hint}")
        return self._cells[member][condition][1]

    def _define_sum(
        self, terms: list[WeightedTerm], measure: str | RatioMetric, is_paired: bool
    ) -> Statistic:
        def get_seed_cells(controller: str, condition: str) -> dict[str, CellRows]:
            members = self.get_members(controller)
            return {
                seed: self._get_cell_rows(member, condition) for seed, member in members.items()
            }

        cell_terms = [
            (weight, get_seed_cells(name, condition)) for weight, name, condition in terms
        ]
        return define_weighted_sum(cell_terms, _resolve_metric(measure), is_paired)


def _build_mean_terms(
    controller: str, conditions: ConditionNames, sign: float = 1.0
) -> list[WeightedTerm]:
    names = [conditions] if isinstance(conditions, str) else list(conditions)
    if not names:
        raise InputError(f"conditions: at least one is required, such as {REFERENCE_CONDITION!r}")
    return [(sign / len(names), controller, name) for name in names]


def _resolve_metric(measure: str | RatioMetric) -> RatioMetric:
    if isinstance(measure, str) and measure not in METRICS:
        raise InputError(f"unknown measure {measure!r}; {suggest_name(measure, METRICS)}")
    return METRICS[measure] if isinstance(measure, str) else measure
