"""Selection of the conditions and start lanes that a report's tables and figures show."""

from collections.abc import Iterable, Sequence

from sf3d_jax.tasks.config.condition import REFERENCE_CONDITION, ConditionConfig
from sf3d_jax.tasks.registry import describe_task
from sf3d_jax.workflows.results.comparison import Comparison

MAX_CONDITION_COLUMNS = 5  # up to this count, every condition gets a column
EXTREME_MU = 0.08


def get_start_lanes(comparison: Comparison) -> Sequence[str | None]:
    """Return the start lanes that group the vehicles, or `[None]` for a map task."""
    return describe_task(comparison.config).start_lanes or [None]


def select_sweep_conditions(comparison: Comparison, field: str) -> dict[str, float]:
    """Return the reference and the conditions that set only `field`, sorted by its value."""
    values = {
        name: getattr(config, field)
        for name, config in comparison.condition_configs.items()
        if config == ConditionConfig(**{field: getattr(config, field)})
        and (name == REFERENCE_CONDITION or config != ConditionConfig())
    }
    return dict(sorted(values.items(), key=lambda item: item[1]))


def select_key_conditions(comparison: Comparison) -> dict[str, list[str]]:
    """Map each summary column to the conditions that it averages.

    Above `MAX_CONDITION_COLUMNS`, use the paper's friction levels and each controller's worst case.
    """
    treated_conditions = [
        name for name in comparison.condition_configs if name != REFERENCE_CONDITION
    ]
    if len(treated_conditions) <= MAX_CONDITION_COLUMNS:
        return {name: [name] for name in treated_conditions}
    friction_sweep = select_sweep_conditions(comparison, "mu")
    columns = {name: [name] for name, mu in reversed(friction_sweep.items()) if mu in (0.35, 0.18)}
    if extreme_conditions := [name for name, mu in friction_sweep.items() if mu <= EXTREME_MU]:
        columns[f"mu<={EXTREME_MU}"] = extreme_conditions
    covered_conditions = {*extreme_conditions, *select_sweep_conditions(comparison, "grade")}
    worst_conditions = (
        find_worst_condition(comparison, name, treated_conditions)
        for name in comparison.controller_groups
    )
    return columns | {
        name: [name] for name in worst_conditions if name and name not in covered_conditions
    }


def find_worst_condition(
    comparison: Comparison, controller: str, conditions: Iterable[str]
) -> str | None:
    """Return the entry of `conditions` with the largest passage loss for `controller`, if any."""
    common_conditions = set(comparison.get_common_conditions(controller))
    changes = {
        name: comparison.get_passage_change(controller, name)
        for name in conditions
        if name in common_conditions
    }
    losses = {name: change for name, change in changes.items() if change < 0}
    return min(losses, key=losses.__getitem__, default=None)
