"""Storage of escapes in the scenario library, each as a child scenario of its crash."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from sf3d_jax.errors import InputError
from sf3d_jax.tasks.scenarios.extensions import EscapeExtension
from sf3d_jax.tasks.scenarios.parameter_space import ParameterValues
from sf3d_jax.workflows.adversary.escape_search import DEFAULT_LEAD_TIME, EscapeSearch
from sf3d_jax.workflows.library.library import Library
from sf3d_jax.workflows.library.sweep_factory import (
    ControllerInput,
    StoredScenario,
    TemplateOverride,
)


def check_avoidable(
    ids: int | Iterable[int],
    library: str | Path = "scenarios.duckdb",
    *,
    lead: float = DEFAULT_LEAD_TIME,
    template: TemplateOverride = None,
    controller: ControllerInput = None,
) -> list[dict[str, Any]]:
    """Search for an escape from each stored crash, and store the escapes.

    Args:
        ids: One or more scenario ids.
        library: Path of the library file.
        lead: Time before the crash at which the escape starts, in s, at most 10.
        template: The template, if it is user code or a file that has moved.
        controller: The ego's controller; by default the stored one.

    Returns:
        Per scenario, a dict with `id`, `crash_time` (None without a collision), `tried` (the
        maneuver count), and `escape_id` and `escape` (None if no escape was found).

    Raises:
        InputError: If `lead` is out of range, or a scenario is unknown or is itself an escape.
    """
    if not 0 < lead <= 10:
        raise InputError(f"lead: must be greater than 0 and at most 10 s, got {lead:g}")
    results = []
    searches = dict[str, EscapeSearch]()
    with Library(library, write=True, create=False) as scenario_library:
        scenario_ids = map(int, ids if isinstance(ids, Iterable) else [ids])
        scenarios = [
            scenario_library.scenario(id, template=template, controller=controller)
            for id in scenario_ids
        ]
        for scenario in scenarios:
            if EscapeExtension.name in scenario.config.add:
                raise InputError(f"scenario {scenario.id} is an escape; expected a crash scenario")
        for scenario in scenarios:
            if (key := scenario.config.model_dump_json()) not in searches:
                searches[key] = EscapeSearch(scenario.sweep)
            results.append(_check_scenario(scenario_library, searches[key], scenario, lead))
    return results


def _check_scenario(
    library: Library, escape_search: EscapeSearch, scenario: StoredScenario, lead: float
) -> dict[str, Any]:
    result = {"id": scenario.id, "crash_time": None, "tried": 0, "escape_id": None, "escape": None}
    [row] = escape_search.base_sweep.pair(scenario.values, scenario.seeds).to_pylist()
    if row["failure"] != "collision":
        return result
    escapes = escape_search.find_escapes(scenario.values, scenario.seeds, row["failure_time"], lead)
    attempt_count = int(escapes.attempt_count[0])
    crash_result = result | {"crash_time": row["failure_time"], "tried": attempt_count}
    if not escapes.is_found[0]:
        return crash_result
    [id] = store_escapes(library, escape_search, escapes.values, scenario.seeds, [scenario.id])
    escape = {name: float(escapes.values[name][0]) for name in EscapeExtension().parameters}
    return crash_result | {"escape_id": id, "escape": escape}


def store_escapes(
    library: Library,
    escape_search: EscapeSearch,
    values: ParameterValues,
    seeds: np.ndarray,
    crash_ids: Sequence[int],
) -> list[int]:
    """Store each escape as a child of its entry in `crash_ids`, and return the escapes' ids."""
    if not len(crash_ids):
        return []
    table = escape_search.escape_sweep.pair(values, seeds)
    table = table.append_column("parent", pa.array(crash_ids, pa.int64()))
    return library.add(escape_search.escape_sweep, table, "adversarial")
