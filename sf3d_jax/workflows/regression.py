"""Resimulation of stored scenarios: `rerun`, `edit`, and `regress` for a suite."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sf3d_jax.core.config.base import MAX_SEED
from sf3d_jax.core.types import ProgressCallback
from sf3d_jax.errors import InputError
from sf3d_jax.tasks.scenarios.registry import resolve_family
from sf3d_jax.tasks.scenarios.sampling import take_values
from sf3d_jax.tasks.scenarios.template import Template
from sf3d_jax.workflows.library import DEFAULT_LIBRARY_PATH, Library, records, suites, writer
from sf3d_jax.workflows.library.database import Database, DatabaseRow
from sf3d_jax.workflows.library.identity import RunProvenance
from sf3d_jax.workflows.library.sweep_factory import (
    ControllerInput,
    TemplateOverride,
    build_sweep_from_config,
    check_not_user_controller,
    check_template_matches,
    get_run_provenance,
    parse_stored_config,
    restore_scenario,
)
from sf3d_jax.workflows.library.table_export import to_json_rows
from sf3d_jax.workflows.sweep.sweep_runner import Sweep


@dataclass(frozen=True)
class RerunResult:
    """The result of `rerun`: a new result and the stored result that it is compared with."""

    id: int
    version: int
    controller: str
    result: DatabaseRow
    stored: DatabaseRow | None  # None if the library has no result of this controller
    differences: list[str]  # metrics that are not bit-identical
    changed: list[str]  # provenance components that changed since the stored result


@dataclass(frozen=True)
class RegressionResult:
    """The result of `regress`: how a suite's verdicts differ from its baseline."""

    suite: str
    baseline: str  # name of the baseline controller
    controller: str
    difference: suites.SuiteDiff  # `changed` lists scenarios whose template has another version
    new_failures: list[DatabaseRow]  # by descending risk


def rerun(
    id: int,
    *,
    version: int | None = None,
    controller: ControllerInput = None,
    template: TemplateOverride = None,
    library: str | Path = DEFAULT_LIBRARY_PATH,
) -> RerunResult:
    """Simulate a stored scenario and compare it with its stored result, without writing.

    The stored result is that of the same controller version and simulator if there is one, and
    otherwise the controller's latest.

    Args:
        id: Scenario id.
        version: Scenario version; by default the latest.
        controller: The ego's controller; by default the stored one.
        template: The template, if it is user code or a file that has moved.
        library: Path of the library file.

    Returns:
        Both results and their differences.

    Raises:
        InputError: If the scenario is unknown or needs user code that was not passed.
    """
    with Library(library) as scenario_library:
        stored_scenario = scenario_library.scenario(
            id, version, template=template, controller=controller
        )
        stored_results = scenario_library.describe(id, version)["results"]
    provenance = get_run_provenance(stored_scenario.sweep)
    result_table = stored_scenario.sweep.pair(stored_scenario.values, stored_scenario.seeds)
    [result] = to_json_rows(result_table.drop_columns(["seed", "parameters"]))
    controller_results = [
        previous_result
        for previous_result in stored_results
        if previous_result["controller"] == provenance.controller
    ]
    previous_result = min(
        controller_results,
        key=lambda stored_result: bool(provenance.list_changes_since(stored_result)),
        default=None,
    )
    differing_metrics = [
        name
        for name in result
        if previous_result and previous_result.get(name, result[name]) != result[name]
    ]
    changed_components = provenance.list_changes_since(previous_result) if previous_result else []
    return RerunResult(
        stored_scenario.id,
        stored_scenario.version,
        provenance.controller,
        result,
        previous_result,
        differing_metrics,
        changed_components,
    )


def edit(
    id: int,
    parameters: Mapping[str, Any] = {},
    *,
    seed: int | None = None,
    controller: ControllerInput = None,
    template: TemplateOverride = None,
    library: str | Path = DEFAULT_LIBRARY_PATH,
) -> DatabaseRow:
    """Simulate a stored scenario with changed values and store it as its next version.

    The new version uses the template's current version. An edit that changes no simulation input
    stores the result but creates no version.

    Args:
        id: Scenario id.
        parameters: One new value per name. A value may lie outside its distribution.
        seed: Scenario seed; by default the stored one.
        controller: The ego's controller; by default the stored one.
        template: The template, if it is user code or a file that has moved.
        library: Path of the library file.

    Returns:
        `Library.describe` of the scenario's latest version.

    Raises:
        InputError: If a value is invalid or the result would duplicate another scenario.
    """
    if seed is not None and not 0 <= seed <= MAX_SEED:
        raise InputError(f"seed: must be from 0 to {MAX_SEED}, got {seed}")
    if array_names := [name for name, value in parameters.items() if np.ndim(value)]:
        raise InputError(
            "parameters: each parameter must have a single value, "
            f"got a sequence for {array_names[0]!r}"
        )
    with Library(library, write=True, create=False) as scenario_library:
        stored_scenario = restore_scenario(
            scenario_library.database, id, None, template, controller, require_same_version=False
        )
        sweep, space = stored_scenario.sweep, stored_scenario.sweep.space
        changed_values = {space.resolve_name(name): value for name, value in parameters.items()}
        values = space.read(space.decode_choices(stored_scenario.values) | changed_values)
        result_table = sweep.pair(values, stored_scenario.seed if seed is None else seed)
        writer.add_scenario_version(
            scenario_library.database, get_run_provenance(sweep), result_table, id
        )
        return scenario_library.describe(id)


def regress(
    suite: str,
    controller: ControllerInput = None,
    *,
    templates: Iterable[str | Template] = (),
    save: str | None = None,
    replace: bool = False,
    store: bool = True,
    library: str | Path = DEFAULT_LIBRARY_PATH,
    progress: ProgressCallback | None = None,
) -> RegressionResult:
    """Simulate the scenario versions of a suite and compare the verdicts with its baseline.

    Args:
        suite: Suite name.
        controller: The controller under test; by default the baseline's.
        templates: Templates that are user code or files that have moved.
        save: Name of a suite in which to save the new verdicts.
        replace: Whether `save` may overwrite an existing suite.
        store: Whether to store the results, except those of scenarios whose template version has
            changed. If false, the library is opened read-only.
        library: Path of the library file.
        progress: Called with the completed and total scenario counts.

    Returns:
        The difference from the baseline and the new failures.

    Raises:
        InputError: If the suite is unknown, or `save` is set without `store`.
    """
    if save is not None and not store:
        raise InputError(
            "save: writes to the library, so it cannot be combined with --no-store (store=False)"
        )
    report_progress = progress or (lambda completed_count, total_count: None)
    with Library(library, write=store, create=False) as scenario_library:
        database = scenario_library.database
        previous_members = suites.read_members(scenario_library.database, suite)
        if save is not None:
            suites.check_suite_name(database, save, replace)
        baseline_controller = previous_members["controller"][0].as_py()
        if controller is None:
            check_not_user_controller(controller := baseline_controller)
        member_tables: list[pa.Table] = []
        changed_ids = []
        completed_count = 0
        for sweep, rows in _group_by_sweep(database, suite, templates, controller):
            provenance = get_run_provenance(sweep)
            batch_tables = []
            values = sweep.space.read(records.read_parameter_columns(database, rows))
            for batch in sweep.executor.split_batches(len(rows)):
                report_progress(completed_count, len(previous_members))
                seeds = rows["seed"][batch].to_numpy()
                batch_tables.append(sweep.pair(take_values(values, batch), seeds))
                completed_count += len(batch_tables[-1])
            result_table = pa.concat_tables(batch_tables)
            if provenance.template_version != rows["template_version"][0].as_py():
                changed_ids += rows["id"].to_pylist()  # another template version, so do not store
            elif store:
                writer.record_results(database, provenance, result_table, rows)
            member_tables.append(_build_member_table(rows, result_table, provenance))
        if completed_count != len(previous_members):
            raise InputError(
                f"{database.path}: is corrupt: missing scenarios of suite {suite!r}; "
                f"expected {len(previous_members):,}, got {completed_count:,}"
            )
        current_members = pa.concat_tables(member_tables)
        if save is not None:
            suites.save_members(database, save, current_members)
    verdict_diff = suites.compute_diff(previous_members, current_members)
    difference = dataclasses.replace(verdict_diff, changed=sorted(changed_ids))
    failures = current_members.filter(
        pc.field("id").isin(pa.array(difference.newly_failing, pa.int64()))
    )
    failures = failures.select(["id", "template", "failure", "risk", "road_caused"])
    new_failures = to_json_rows(failures.sort_by([("risk", "descending"), ("id", "ascending")]))
    return RegressionResult(
        suite, baseline_controller, provenance.controller, difference, new_failures
    )


def _group_by_sweep(
    database: Database, suite: str, templates: Iterable[str | Template], controller: ControllerInput
) -> Iterator[tuple[Sweep, pa.Table]]:
    """Yield the suite's `history` rows, grouped into the fewest sweeps that can run them."""
    template_overrides = [templates] if isinstance(templates, str | Template) else templates
    templates_by_name = {
        (resolve_family(template) if isinstance(template, str) else template).name: template
        for template in template_overrides
    }
    rows = database.fetch_table(
        """SELECT history.* FROM history JOIN suites USING (id, version) WHERE suite = $suite
           ORDER BY id""",
        suite=suite,
    )
    groups = rows.group_by(["template", "template_version", "setup"], use_threads=False)
    group_keys = groups.aggregate([])
    if unused_templates := templates_by_name.keys() - set(group_keys["template"].to_pylist()):
        raise InputError(
            f"template: suite {suite!r} does not use template {min(unused_templates)!r}"
        )
    configs_by_key = {}
    setup_ids_by_key = defaultdict(list)
    for name, version, setup_id in zip(*group_keys.to_pydict().values(), strict=True):
        setup_row = records.read_setup(database, setup_id)
        config = parse_stored_config(setup_row, templates_by_name.get(name), controller)
        config = config.model_copy(
            update={"parameters": {}, "constraints": (), "controller": "idm"}
        )
        key = name, version, config.model_dump_json()
        configs_by_key[key] = config
        setup_ids_by_key[key].append(setup_id)
    for key, config in configs_by_key.items():
        name, version, _ = key
        group_rows = rows.filter(pc.field("setup").isin(setup_ids_by_key[key]))
        is_template = pc.field("template") == name
        group_rows = group_rows.filter(is_template & (pc.field("template_version") == version))
        sweep = build_sweep_from_config(config, templates_by_name.get(name), controller)
        first_row = group_rows.slice(0, 1).to_pylist()[0]
        check_template_matches(sweep, first_row, require_same_version=False)
        yield sweep, group_rows


def _build_member_table(rows: pa.Table, results: pa.Table, provenance: RunProvenance) -> pa.Table:
    columns = {name: rows[name] for name in ("id", "version", "template")}
    columns |= {name: results[name] for name in ("verdict", "failure", "risk", "road_caused")}
    provenance_fields = "controller", "controller_version"
    return pa.table(
        columns | {name: [getattr(provenance, name)] * len(rows) for name in provenance_fields}
    )
