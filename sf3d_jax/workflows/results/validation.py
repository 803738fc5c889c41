"""Validation that multiple results simulated the same worlds and can be paired."""

from collections.abc import Sequence
from typing import Any

from sf3d_jax.core.differences import format_differences
from sf3d_jax.core.hashing import MATCHED_DIGEST_KEYS
from sf3d_jax.errors import InputError
from sf3d_jax.execution.provenance import NUMERICAL_ENVIRONMENT_KEYS
from sf3d_jax.workflows.results.results import Results

UNMATCHED_KEYS = ("controllers", "conditions", "custom_conditions")  # settings that may differ


def check_results_match(runs: Sequence[Results]) -> None:
    """Raise `InputError` if `runs` differ in worlds, simulator, or the definition of a name."""
    first_occurrences: dict[str, tuple[int, Any]] = {}
    for index, results in enumerate(runs):
        identifiers = _collect_identifiers(results)
        for label, value in identifiers:
            first_occurrences.setdefault(label, (index, value))
        if mismatches := {
            label: first_occurrences[label][0]
            for label, value in identifiers
            if first_occurrences[label][1] != value
        }:
            first_index = min(mismatches.values())
            names = (str(runs[i].folder or f"results {i + 1}") for i in (first_index, index))
            reason = format_differences(
                _get_matched_settings(runs[first_index]),
                _get_matched_settings(results),
                "is {} and {}",
            )
            suffix = f" ({reason})" if reason else ""
            raise InputError(
                f"{' and '.join(names)} cannot be paired: they differ in "
                f"{', '.join(list(mismatches)[:6])}{suffix}"
            )


def _collect_identifiers(results: Results) -> list[tuple[str, Any]]:
    run_inputs = results.manifest["run"]
    identifiers = [
        ("the simulator's code", run_inputs["source_digest"]),
        ("precision", run_inputs["float64"]),
    ]
    for cell in results.manifest["digests"]:
        digests = cell["digests"]
        identifiers += [(key, digests[key]) for key in MATCHED_DIGEST_KEYS if key != "controller"]
        identifiers += [
            (f"the controller {cell['controller']!r}", digests["controller"]),
            (f"the terrain of {cell['condition']!r}", digests["terrain"]),
        ]
    return identifiers


def _get_matched_settings(results: Results) -> dict[str, Any]:
    config, run_inputs = results.manifest["config"], results.manifest["run"]
    matched_settings = {key: value for key, value in config.items() if key not in UNMATCHED_KEYS}
    return matched_settings | {key: run_inputs[key] for key in NUMERICAL_ENVIRONMENT_KEYS}
